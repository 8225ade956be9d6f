"""The records in tests/released/. Running this module rewrites them from the imported checkout."""

from pathlib import Path

import logitkit
from interface import c_abi, command_line, cpp_headers, python_names, rust_crate
from interface.facts import as_record

FOLDER = Path(__file__).parents[2] / "released"
DESCRIBERS = {
    "c.txt": c_abi.facts,
    "cpp.txt": cpp_headers.facts,
    "python.txt": python_names.facts,
    "command.txt": command_line.facts,
    "rust.txt": rust_crate.facts,
}

if __name__ == "__main__":
    for name, describe in DESCRIBERS.items():
        (FOLDER / name).write_text(as_record(describe(Path(logitkit.__file__).parents[2])))

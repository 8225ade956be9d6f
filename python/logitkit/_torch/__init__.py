"""The torch side of each operator. Imported only once a tensor has been seen."""

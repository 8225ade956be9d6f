use std::path::PathBuf;

use candle_core::{DType, Device, Result, Tensor, Var};
use logitkit_candle::{ErrorKind, Recorder};
use safetensors::SafeTensors;

use crate::{on_each_device, refused, values};

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

#[test]
fn a_recording_has_the_names_and_the_metadata_of_version_1() -> Result<()> {
    on_each_device(|device| {
        let x = Tensor::new(&[[1f32, 2.], [3., 4.]], device)?;
        let recorder = Recorder::new();
        recorder.record("z \"é\"", &x.t()?)?;
        recorder.clone().record_tuple("attn", &[&x, &x.get(1)?])?;
        recorder.record_tuple("attn", &[&x.to_dtype(DType::BF16)?, &x.sum_all()?])?;
        let file = scratch("names.safetensors");
        recorder.save(&file)?;

        let (_, header) = SafeTensors::read_metadata(&std::fs::read(&file)?)?;
        let metadata = header.metadata().as_ref().unwrap();
        assert_eq!(metadata["logitkit.record.version"], "1");
        let order = r#"["z \"é\"","attn","attn[1]","attn#2","attn#2[1]"]"#;
        assert_eq!(metadata["logitkit.record.order"], order);
        let saved = candle_core::safetensors::load(&file, &Device::Cpu)?;
        assert_eq!(values(&saved["z \"é\""]), [1., 3., 2., 4.]);
        assert_eq!(values(&saved["attn[1]"]), [3., 4.]);
        assert_eq!(saved["attn#2"].dtype(), DType::BF16);
        assert_eq!(saved["attn#2[1]"].to_scalar::<f32>()?, 10.);
        Ok(())
    })
}

#[test]
fn a_later_write_leaves_the_recording_as_it_was() -> Result<()> {
    let state = Var::new(&[1f32, 2.], &Device::Cpu)?;
    let recorder = Recorder::new();
    recorder.record("state", &state)?;
    state.set(&state.zeros_like()?)?;
    let file = scratch("copied.safetensors");
    recorder.save(&file)?;
    let saved = candle_core::safetensors::load(&file, &Device::Cpu)?;
    assert_eq!(values(&saved["state"]), [1., 2.]);
    Ok(())
}

#[test]
fn a_missing_folder_and_a_name_that_is_taken_are_named() -> Result<()> {
    let x = Tensor::new(&[1f32], &Device::Cpu)?;
    let recorder = Recorder::new();
    recorder.record_tuple("a", &[&x, &x])?;
    let error = recorder.save(scratch("absent/a.safetensors")).unwrap_err();
    assert!(error.to_string().contains("absent"), "{error}");
    recorder.record("a[1]", &x)?;
    let saved = recorder.save(scratch("taken.safetensors"));
    refused(saved, ErrorKind::Value, &["record: name \"a[1]\""]);
    Ok(())
}

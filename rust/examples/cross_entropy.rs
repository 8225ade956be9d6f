//! A loss with an ignored label, then the error for a label that is neither a class nor ignored.

use logitkit::{Context, CrossEntropyOptions, View};

fn main() -> logitkit::Result<()> {
    let values: Vec<f32> = (0..12).map(|i| (i as f32).sin()).collect();
    let logits = View::new(&values, &[3, 4])?;
    let options = CrossEntropyOptions::default();
    let mut cpu = Context::new()?;

    let loss = cpu.cross_entropy(logits, View::vector(&[2i64, -100, 1]), &options)?;
    println!("loss {:.5}", loss.item());

    if let Err(error) = cpu.cross_entropy(logits, View::vector(&[2i64, -1, 1]), &options) {
        println!("{error}");
    }
    Ok(())
}

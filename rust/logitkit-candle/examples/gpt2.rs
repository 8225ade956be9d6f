//! GPT-2 in candle. It prints the loss of an answer, with the prompt's labels masked, and then the
//! model's own greedy answer.
//!
//! ```sh
//! hf download distilbert/distilgpt2 model.safetensors tokenizer.json --local-dir distilgpt2
//! cargo run --release --example gpt2 -- distilgpt2 "The ferry leaves at" " noon every day."
//! ```

use std::path::Path;

use candle_core::{D, DType, Device, IndexOp, Module, Result, Tensor, bail};
use candle_nn::{LayerNorm, Linear, VarBuilder};
use logitkit_candle::loss::cross_entropy;
use logitkit_candle::{Embedding, LogitsProcessor, linear_cross_entropy, softmax};
use tokenizers::Tokenizer;

/// Every size of GPT-2 has these.
const HEAD_WIDTH: usize = 64;
const EPSILON: f64 = 1e-5;

const NEW_TOKENS: usize = 8;

/// GPT-2 stores a layer's weight as (inputs, outputs).
fn linear(vb: VarBuilder) -> Result<Linear> {
    Ok(Linear::new(
        vb.get_unchecked("weight")?.t()?,
        Some(vb.get_unchecked("bias")?),
    ))
}

fn layer_norm(vb: VarBuilder) -> Result<LayerNorm> {
    Ok(LayerNorm::new(
        vb.get_unchecked("weight")?,
        vb.get_unchecked("bias")?,
        EPSILON,
    ))
}

fn table(vb: VarBuilder) -> Result<Embedding> {
    let weight = vb.get_unchecked("weight")?;
    let width = weight.dim(1)?;
    Ok(Embedding::new(weight, width))
}

struct Block {
    attention_norm: LayerNorm,
    query_key_value: Linear,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn load(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: layer_norm(vb.pp("ln_1"))?,
            query_key_value: linear(vb.pp("attn.c_attn"))?,
            attention_out: linear(vb.pp("attn.c_proj"))?,
            mlp_norm: layer_norm(vb.pp("ln_2"))?,
            up: linear(vb.pp("mlp.c_fc"))?,
            down: linear(vb.pp("mlp.c_proj"))?,
        })
    }

    /// `x` has shape (time, width), and `mask` adds -inf to the scores of later positions.
    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (time, width) = x.dims2()?;
        let all = x
            .apply(&self.attention_norm)?
            .apply(&self.query_key_value)?;
        let all = all
            .reshape((time, 3, (), HEAD_WIDTH))?
            .permute((1, 2, 0, 3))?
            .contiguous()?;
        let scores = (all.i(0)?.matmul(&all.i(1)?.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
        let heads = softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&all.i(2)?)?;
        let x = (x + heads
            .transpose(0, 1)?
            .reshape((time, width))?
            .apply(&self.attention_out)?)?;
        &x + x
            .apply(&self.mlp_norm)?
            .apply(&self.up)?
            .gelu()?
            .apply(&self.down)?
    }
}

struct Gpt2 {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Gpt2 {
    fn load(file: &Path, device: &Device) -> Result<Self> {
        let weights =
            candle_core::safetensors::load(file, device).map_err(|error| error.with_path(file))?;
        let mut vb = VarBuilder::from_tensors(weights, DType::F32, device);
        if vb.contains_tensor("transformer.wte.weight") {
            vb = vb.pp("transformer");
        }
        let layers = (0..).map(|layer| vb.pp(format!("h.{layer}")));
        let layers = layers.take_while(|layer| layer.contains_tensor("ln_1.weight"));
        Ok(Self {
            tokens: table(vb.pp("wte"))?,
            positions: table(vb.pp("wpe"))?,
            blocks: layers.map(Block::load).collect::<Result<_>>()?,
            norm: layer_norm(vb.pp("ln_f"))?,
        })
    }

    /// The last hidden states. A text that is longer than the position table is an error.
    fn hidden(&self, ids: &[u32]) -> Result<Tensor> {
        let device = self.head().device();
        let time = ids.len();
        let places = Tensor::arange(0, time as u32, device)?;
        let mut x = (self.tokens.forward(&Tensor::new(ids, device)?)?
            + self.positions.forward(&places)?)?;
        let mask = Tensor::tril2(time, DType::F32, device)?.log()?;
        for block in &self.blocks {
            x = block.forward(&x, &mask)?;
        }
        x.apply(&self.norm)
    }

    /// The head's weight is the table of tokens.
    fn head(&self) -> &Tensor {
        self.tokens.embeddings()
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, prompt, answer] = &arguments[..] else {
        bail!("usage: gpt2 MODEL_FOLDER PROMPT ANSWER");
    };
    let device = match Device::cuda_if_available(0)? {
        Device::Cpu => Device::metal_if_available(0)?,
        gpu => gpu,
    };
    let model = Gpt2::load(&Path::new(folder).join("model.safetensors"), &device)?;
    let file = Path::new(folder).join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&file)
        .map_err(|error| candle_core::Error::msg(error).with_path(&file))?;
    let encode = |text: &str| match tokenizer.encode(text, false) {
        Ok(encoded) if encoded.is_empty() => bail!("the prompt and the answer must not be empty"),
        Ok(encoded) => Ok(encoded.get_ids().to_vec()),
        Err(error) => bail!("{error}"),
    };
    let (prompt, answer) = (encode(prompt)?, encode(answer)?);

    // Each position is labelled with the next token, unless that belongs to the prompt.
    let mut labels = vec![-100i64; prompt.len() - 1];
    labels.extend(answer.iter().map(|&id| i64::from(id)));
    let labels = Tensor::new(labels, &device)?;
    let hidden = model.hidden(&[&prompt[..], &answer[..answer.len() - 1]].concat())?;
    let loss = cross_entropy(&hidden.matmul(&model.head().t()?)?, &labels)?;
    println!("loss        {}", loss.to_scalar::<f32>()?);
    let fused = linear_cross_entropy(&hidden, model.head(), &labels)?;
    println!("fused loss  {}", fused.to_scalar::<f32>()?);

    let mut greedy = LogitsProcessor::new(0, None, None);
    let mut ids = prompt.clone();
    for _ in 0..NEW_TOKENS {
        let last = model.hidden(&ids)?.i(ids.len() - 1..)?;
        ids.push(greedy.sample(&last.matmul(&model.head().t()?)?)?);
    }
    let text = tokenizer
        .decode(&ids[prompt.len()..], false)
        .map_err(candle_core::Error::msg)?;
    println!("greedy      {text:?}");
    Ok(())
}

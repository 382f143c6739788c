//! Tiny synthetic checkpoints.

use std::collections::BTreeMap;
use std::path::PathBuf;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::Home;

/// Every element of a tensor holds the number of its row, counted across experts,
/// modulo 256 so that BF16 holds it exactly.
pub struct Checkpoint {
    pub config: Json,
    pub tokenizer: Json,
    pub settings: Json,
    /// More JSON files, by path.
    pub extras: BTreeMap<&'static str, Json>,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl Checkpoint {
    pub fn llama() -> Self {
        let mut checkpoint = Self::attention_only("LlamaForCausalLM");
        checkpoint.add("mlp.gate_proj.weight", &[64, 32]);
        checkpoint.add("mlp.up_proj.weight", &[64, 32]);
        checkpoint.add("mlp.down_proj.weight", &[32, 64]);
        checkpoint
    }

    pub fn granite() -> Self {
        let mut checkpoint = Self::attention_only("GraniteMoeForCausalLM");
        checkpoint.config["num_local_experts"] = json!(2);
        checkpoint.config["num_experts_per_tok"] = json!(1);
        checkpoint.config["logits_scaling"] = json!(6.0);
        checkpoint.add("block_sparse_moe.router.layer.weight", &[2, 32]);
        checkpoint.add("block_sparse_moe.input_linear.weight", &[2, 128, 32]);
        checkpoint.add("block_sparse_moe.output_linear.weight", &[2, 32, 64]);
        checkpoint
    }

    fn attention_only(architecture: &str) -> Self {
        let mut alphabet: Vec<String> = ByteLevel::alphabet().iter().map(char::to_string).collect();
        alphabet.sort();
        let mut checkpoint = Self {
            config: json!({
                "architectures": [architecture], "vocab_size": 288, "hidden_size": 32, "intermediate_size": 64,
                "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
                "max_position_embeddings": 128, "tie_word_embeddings": true,
            }),
            tokenizer: Json::Null,
            settings: json!({ "bos_token": "<s>", "eos_token": { "content": "</s>" }, "chat_template": "inline" }),
            extras: BTreeMap::new(),
            shapes: BTreeMap::from([
                ("model.embed_tokens.weight".to_owned(), vec![288, 32]),
                ("model.norm.weight".to_owned(), vec![32]),
            ]),
            dtype: Dtype::BF16,
            shards: 1,
        };
        checkpoint.set_vocabulary(
            alphabet,
            &[["H", "e"], ["l", "l"], ["He", "ll"], ["1", "2"], ["3", "4"], ["Ġ", "Ġ"]],
        );
        checkpoint.tokenizer["pre_tokenizer"] =
            json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
        checkpoint.add("input_layernorm.weight", &[32]);
        checkpoint.add("post_attention_layernorm.weight", &[32]);
        for (name, rows) in [("q", 32), ("k", 16), ("v", 16), ("o", 32)] {
            checkpoint.add(&format!("self_attn.{name}_proj.weight"), &[rows, 32]);
        }
        checkpoint
    }

    /// The ids are: `<unk>`, `<s>`, `</s>`, the alphabet, and what each merge makes.
    pub fn set_vocabulary(&mut self, alphabet: Vec<String>, merges: &[[&str; 2]]) {
        let special = ["<unk>", "<s>", "</s>"];
        let texts = special
            .map(str::to_owned)
            .into_iter()
            .chain(alphabet)
            .chain(merges.iter().map(|pair| pair.concat()));
        let vocab: BTreeMap<String, u32> = texts.zip(0..).collect();
        let added = special.map(|text| {
            json!({
                "id": vocab[text], "content": text, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        self.tokenizer =
            json!({ "added_tokens": added, "model": { "type": "BPE", "vocab": vocab, "merges": merges } });
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        self.shapes.insert(format!("model.layers.0.{name}"), shape.to_vec());
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut documents = vec![
            ("config.json", self.config.clone()),
            ("tokenizer.json", self.tokenizer.clone()),
            ("tokenizer_config.json", self.settings.clone()),
        ];
        documents.extend(self.extras.clone());
        let mut files = BTreeMap::new();
        let mut weight_map = BTreeMap::new();
        for shard in 0..self.shards {
            let file = if self.shards == 1 {
                "model.safetensors".to_owned()
            } else {
                format!("model-{shard}.safetensors")
            };
            let share = self.shapes.iter().skip(shard).step_by(self.shards);
            let tensors: Vec<_> = share.map(|(name, shape)| (name, shape, self.data(shape))).collect();
            let views = tensors.iter().map(|(name, shape, data)| {
                (name, TensorView::new(self.dtype, shape.to_vec(), data).unwrap())
            });
            weight_map.extend(tensors.iter().map(|(name, ..)| (*name, file.clone())));
            files.insert(file, safetensors::serialize(views, None).unwrap());
        }
        documents.extend(
            (self.shards > 1).then(|| ("model.safetensors.index.json", json!({ "weight_map": weight_map }))),
        );
        files.extend(
            documents.into_iter().map(|(name, json)| (name.to_owned(), json.to_string().into_bytes())),
        );
        files
    }

    /// Writes the folder `tiny`.
    pub fn save(&self, home: &Home) -> PathBuf {
        for (name, bytes) in self.files() {
            home.write(&format!("tiny/{name}"), bytes);
        }
        home.path("tiny")
    }

    fn data(&self, shape: &[usize]) -> Vec<u8> {
        let columns = if shape.len() == 1 { 1 } else { shape[shape.len() - 1] };
        let encode = |value: f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        (0..shape.iter().product()).flat_map(|index: usize| encode((index / columns % 256) as f32)).collect()
    }
}

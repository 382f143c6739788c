//! Verifies that the engine, given our metadata, tokenizes as the checkpoint's own tokenizer does.

use std::os::fd::AsRawFd;
use std::path::Path;

use numaserve_llama::Model;
use tokenizers::Tokenizer;

use super::roles::Edges;
use super::{Variant, unusable};
use crate::error::{FileContext, ModelError, Result};
use crate::gguf::{Metadata, write_header};

/// Where tokenizers tend to disagree.
const AWKWARD_TEXTS: &[&str] = &[
    "Hello, world! The quick brown fox jumps over the lazy dog.",
    "",
    " ",
    " leading and trailing  ",
    "a  b   c    d\te\t\tf \t g",
    "one\ntwo\n\nthree\r\nfour \n \n  five\n\n\n",
    "I'm sure they'll say it's John's; we'd've DON'T I'LL 'tis ''quoted''",
    "1 12 123 1234 12345 1234567890 3.14159 1,000,000 -7e-10 0xFF a1b22 ½ ²³ ٣٤٥",
    "x =  1\n    2,   30\t\t4\n\n5",
    "fn main() {\n    let camelCase = HTTPServer::new(&[a, b])?;\n\t// snake_case\n}\n",
    "{\"name\": \"get_weather\", \"arguments\": {\"city\": \"Zürich\", \"days\": [1, 2]}}",
    "https://example.com/a/b?c=d&e=%20#f user@example.com C:\\dir\\file.txt */\n/*",
    "?!... --- === ((())) $100 #tag @you <b>bold</b> a+b=c ~`^|.\n\n",
    "naïve café Ångström ÉCOLE straße İstanbul e\u{301}a\u{308} ﬁne Ａｂ",
    "Привет, мир! Γειά σου. مرحبا بالعالم שלום नमस्ते दुनिया สวัสดี",
    "你好，世界。こんにちは、カタカナ 한국어 mixed中文123",
    "🦙 😀😀 👩‍👩‍👧 🇨🇭 ✅\u{fe0f} 𝔘𝔫𝔦",
    "no\u{a0}break zero\u{200b}width\u{3000}wide “quotes” — dash… \u{feff}\u{fffd}",
    "aaaaaaaaaaaaaaaaaaaaaaaaa ------------------------- !!!!!!!",
];
/// WordPiece gives up on one of over 100 letters.
const LONG_WORD: usize = 101;
/// How many added tokens are tried from each end of their list.
const ADDED_TOKENS_TRIED: usize = 16;

/// A text, and the ids that it must have.
type Expectation = (String, Vec<u32>);

/// SentencePiece drops the spaces at the end of a text, and llama.cpp follows it. Some of its conversions to a
/// `tokenizer.json` keep one, so with `is_sentencepiece` none is tried.
pub fn expectations(
    tokenizer: &Tokenizer,
    edges: &Edges,
    is_sentencepiece: bool,
) -> Result<Vec<Expectation>> {
    let mut added = Vec::from_iter(tokenizer.get_added_tokens_decoder());
    added.sort_by_key(|(id, _)| *id);
    let sample = added.iter().take(ADDED_TOKENS_TRIED).chain(added.iter().rev().take(ADDED_TOKENS_TRIED));
    let in_context = sample.map(|(_, token)| format!("{0}user\nHi {0} there{0}{0}\n", token.content));
    let expect = |mut text: String| {
        if is_sentencepiece {
            text = added.iter().fold(text.trim_end().into(), |text: String, (_, token)| {
                text.replace(&format!(" {}", token.content), &token.content)
            });
        }
        let encoding = tokenizer.encode(text.as_str(), false).map_err(unusable)?;
        Ok((text, edges.start.iter().chain(encoding.get_ids()).chain(&edges.end).copied().collect()))
    };
    let awkward = AWKWARD_TEXTS.iter().map(|&text| text.to_owned()).chain(["a".repeat(LONG_WORD)]);
    awkward.chain(in_context).map(expect).collect()
}

/// Gives `metadata` with the first variant that meets every expectation.
pub fn first_variant_met(
    expectations: &[Expectation],
    mut metadata: Metadata,
    variants: Vec<Variant>,
    scratch: &Path,
) -> Result<Metadata> {
    let mut most_met = 0;
    for (key, value) in variants {
        metadata.set(key, value);
        let model = load(&metadata, scratch)?;
        let differs = |(text, expected): &Expectation| {
            let same = |ids: Vec<i32>| ids.into_iter().map(i32::cast_unsigned).eq(expected.iter().copied());
            !model.tokenize(text, true, true).is_ok_and(same)
        };
        match expectations.iter().position(differs) {
            Some(met) => most_met = most_met.max(met),
            None => return Ok(metadata),
        }
    }
    let (text, _) = &expectations[most_met];
    Err(ModelError::unsupported(format!("llama.cpp would not give its tokenizer's ids for {text:?}")))
}

fn load(metadata: &Metadata, scratch: &Path) -> Result<Model> {
    // A file without a name cannot be left behind.
    let file = tempfile::tempfile_in(scratch).writing(scratch)?;
    write_header(&file, metadata, &[]).writing(scratch)?;
    Model::load_vocabulary(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd()))).map_err(unusable)
}

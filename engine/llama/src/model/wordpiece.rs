//! BERT's own tokenizer, rebuilt from a GGUF's vocabulary. llama.cpp's drops parts of Hangul and Indic text.

use std::ffi::CStr;

use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece as Pieces;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{AddedToken, AddedVocabulary, Model as _, OffsetReferential, OffsetType, PreTokenizer};

use super::{Model, Token};

/// A GGUF marks the pieces that start a word, where the original marks those that go on with one.
const WORD_START: char = '▁';
/// BERT's, which llama.cpp assumes too.
const USUAL_UNKNOWN: Token = 100;
/// A vocabulary may hold a few pieces that its normalizer never gives, such as `<S>`.
const MOST_STRAY_PIECES: usize = 25;

pub(crate) struct WordPiece {
    normalizer: BertNormalizer,
    pieces: Pieces,
    /// Without and with the control tokens.
    added: [AddedVocabulary; 2],
}

impl WordPiece {
    pub(crate) fn of(model: &Model) -> tokenizers::Result<Self> {
        let (mut vocabulary, mut added) = (Vocab::default(), Vec::new());
        let unknown = model.metadata(c"tokenizer.ggml.unknown_token_id").unwrap_or(USUAL_UNKNOWN);
        for token in (0..).take(model.vocabulary_size()) {
            let text = model.stored_text(token);
            let original = match text.strip_prefix(WORD_START) {
                _ if model.is_special(token) => {
                    added.push(AddedToken::from(text.clone(), model.is_control(token)));
                    text
                }
                Some(word) if !word.is_empty() => word.into(),
                _ if token == unknown => text,
                _ => format!("##{text}"),
            };
            vocabulary.insert(original, token.cast_unsigned());
        }
        let unknown =
            vocabulary.iter().find(|(_, id)| id.cast_signed() == unknown).ok_or("it has no unknown token")?;
        let (normalizer, unknown) = (normalizer(model, &vocabulary), unknown.0.clone());
        let pieces = Pieces::builder().vocab(vocabulary).unk_token(unknown).build()?;
        let added = [true, false].map(|are_controls_text| {
            let mut vocabulary = AddedVocabulary::new();
            vocabulary.add_tokens(&added, &pieces, Some(&normalizer));
            vocabulary.set_encode_special_tokens(are_controls_text);
            vocabulary
        });
        Ok(Self { normalizer, pieces, added })
    }

    pub(crate) fn tokenize(&self, text: &str, parse_control: bool) -> tokenizers::Result<Vec<Token>> {
        let mut words =
            self.added[usize::from(parse_control)].extract_and_normalize(Some(&self.normalizer), text);
        BertPreTokenizer.pre_tokenize(&mut words)?;
        words.tokenize(|word| self.pieces.tokenize(word.get()))?;
        let splits = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(splits
            .into_iter()
            .flat_map(|(_, _, tokens)| tokens)
            .flatten()
            .map(|token| token.id.cast_signed())
            .collect())
    }
}

/// Older GGUFs do not say how text is normalized, but their pieces show it.
fn normalizer(model: &Model, vocabulary: &Vocab) -> BertNormalizer {
    let removes = |key: &CStr, is_removed: fn(char) -> bool| {
        let kept =
            vocabulary.keys().filter(|piece| piece.contains(is_removed) && !piece.starts_with(['[', '<']));
        model.metadata(key).unwrap_or_else(|| kept.count() <= MOST_STRAY_PIECES)
    };
    let lowercase = removes(c"tokenizer.ggml.normalizer.lowercase", |letter| letter.is_ascii_uppercase());
    let strips =
        removes(c"tokenizer.ggml.normalizer.strip_accents", |letter| "áàâäãåéèêíñóôöúüç".contains(letter));
    BertNormalizer::new(true, true, Some(strips), lowercase)
}

//! Drafts, right or wrong, leave every later token's logits as they would be without them, bit for bit.

use std::path::Path;
use std::sync::Arc;

use crate::support::cached::{AMPLE, marked};
use crate::support::{NEVER, cores, generated, load_with_best_kernels, random_tokens, settings, stand_in};
use numaserve_llama::{Context, DecodeError, Extent, Split, Token};
use numaserve_protocol::{EngineSpec, KernelChoice, KvCache, MOST_DRAFT_TOKENS, Speculation};
use numaserve_worker::{Catalog, Drafted, Identity, Models, PromptCache, Sequence};

const ANSWER_TOKENS: usize = 100;

fn likeliest(logits: &[f32]) -> Token {
    (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0
}

/// Three turns: the second from the prompt cache, and the third from the context. A sliding window's ring wraps
/// around in the first and the last. `choose` gives each token, from the text so far and its logits.
fn converse(
    path: &Path,
    spec: &EngineSpec,
    choose: &dyn Fn(&[Token], &[f32]) -> Token,
) -> (Vec<Token>, Vec<f32>, Drafted) {
    let models = Models::open(path, spec, Extent::Whole, &Split::default(), &mut |_| {}).unwrap();
    let (context, drafting) =
        models.contexts(numaserve_llama::ContextSettings { batch_tokens: 64, ..settings(1024) }).unwrap();
    let cache = PromptCache::new(Arc::new(Catalog::new(Identity::named(""), None).unwrap()), AMPLE);
    let mut sequence = Sequence::new(&models.main, context, cache).unwrap();
    if let Some(drafting) = drafting {
        sequence = sequence.speculating(drafting, spec.most_drafted()).unwrap();
        sequence.schedule_drafts(|length| length * 7 % 16);
    }
    let (mut text, mut all_logits) = (random_tokens(&models.main, 1, 200), Vec::new());
    for turn in 0..3 {
        let (prompt, end) = (marked(&text, 0), text.len() + ANSWER_TOKENS);
        let mut draw = |logits: &mut [f32]| {
            all_logits.extend_from_slice(logits);
            text.push(choose(&text, logits));
            Ok::<_, DecodeError>(text.last().copied().filter(|_| text.len() < end))
        };
        let mut next = draw(sequence.prefill(&prompt, "", &NEVER).unwrap().1).unwrap();
        while let Some(token) = next {
            next = sequence.advance((token, &[]), ANSWER_TOKENS, &NEVER, &mut draw).unwrap();
        }
        sequence.finish();
        if turn == 0 {
            sequence.prefill(&marked(&random_tokens(&models.main, 2, 70), 0), "", &NEVER).unwrap();
        }
        text.extend(random_tokens(&models.main, turn, 20));
    }
    (text, all_logits, sequence.take_drafted().unwrap_or_default())
}

/// The answer is what `follow` says, but for one token in eleven, which no draft can know.
fn assert_unchanged(name: &str, spec: EngineSpec, follow: fn(&[Token], &[f32]) -> Token) {
    assert_file_unchanged(&generated(&format!("tiny-models/{name}.gguf")), spec, follow);
}

fn assert_file_unchanged(path: &Path, spec: EngineSpec, follow: fn(&[Token], &[f32]) -> Token) {
    let name = path.display();
    let plain = EngineSpec { speculation: None, with_heads: false, draft_model: None, ..spec.clone() };
    let surprise =
        |text: &[Token], logits: &[f32]| (follow(text, logits) + Token::from(text.len() % 11 == 2)) % 500;
    let (text, expected, _) = converse(path, &plain, &surprise);
    let (_, found, Drafted { checked, accepted }) = converse(path, &spec, &|so_far, _| text[so_far.len()]);

    let differs = expected.iter().zip(&found).position(|(one, other)| one.to_bits() != other.to_bits());
    let token = differs.map(|logit| logit * 3 * ANSWER_TOKENS / expected.len());
    assert_eq!((token, found.len()), (None, expected.len()), "{name} with {:?}", spec.kv_cache);
    assert!(10 < accepted && accepted < checked, "{name}: {accepted} of {checked} guesses were right");
}

fn copy(text: &[Token], _: &[f32]) -> Token {
    text[text.len() - 40]
}

fn greedy(_: &[Token], logits: &[f32]) -> Token {
    likeliest(logits)
}

fn with(speculation: Speculation, draft_model: Option<&str>) -> EngineSpec {
    let draft_model = draft_model.map(|name| generated(&format!("tiny-models/{name}.gguf")));
    EngineSpec { speculation: Some(speculation), draft_model, ..EngineSpec::default() }
}

/// A plain cache, experts, sliding windows, and each kind of recurrent state.
const KINDS: [&str; 8] =
    ["llama", "qwen3moe", "gpt-oss", "gemma4", "qwen35", "qwen3next", "granitehybrid", "lfm2"];

#[test]
fn looked_up_drafts_change_nothing_in_any_kind_of_model_or_cache() {
    let (_cores, auto) = (cores(), with(Speculation::Auto, None));
    KINDS.into_iter().for_each(|name| assert_unchanged(name, auto.clone(), copy));
    // Its state is saved whole. It leaves llama.cpp some products, which are too small to be summed otherwise.
    assert_unchanged("rwkv6qwen2", with(Speculation::Ngram, None), copy);
    for (name, kv_cache) in [("qwen35", KvCache::Q8_0), ("gpt-oss", KvCache::Q8_0), ("llama", KvCache::Q4_0)]
    {
        assert_unchanged(
            name,
            EngineSpec { kv_cache, kernels: KernelChoice::Baseline, ..auto.clone() },
            copy,
        );
    }
}

/// As in Gemma, the window fills most of its ring. A restored ring is then out of order for long.
#[test]
fn drafts_change_nothing_in_a_wide_window_that_was_restored() {
    const KEY: &[u8] = b"attention.sliding_window\x04\0\0\0";
    let (_cores, file) = (cores(), tempfile::NamedTempFile::new().unwrap());
    let mut bytes = std::fs::read(generated("tiny-models/gemma3.gguf")).unwrap();
    let value = bytes.windows(KEY.len()).position(|found| found == KEY).unwrap() + KEY.len();
    for window in [150u32, 170, 192] {
        bytes[value..][..4].copy_from_slice(&window.to_le_bytes());
        std::fs::write(&file, &bytes).unwrap();
        assert_file_unchanged(file.path(), with(Speculation::Auto, None), copy);
    }
}

/// ALiBi, IQ1_S, and rows of an odd length.
#[test]
fn where_llama_cpp_does_some_of_the_sums_only_a_choice_by_name_turns_it_on() {
    let _cores = cores();
    for name in ["bloom", "mixtral", "olmo2"] {
        let is_on = [Speculation::Auto, Speculation::Ngram].map(|speculation| {
            let (path, spec) = (generated(&format!("tiny-models/{name}.gguf")), with(speculation, None));
            let models = Models::open(&path, &spec, Extent::Whole, &Split::default(), &mut |_| {}).unwrap();
            assert_eq!(models.main.declined_bytes() > 0, name == "mixtral");
            models.contexts(settings(512)).unwrap().1.is_some()
        });
        assert_eq!(is_on, [false, true], "{name}");
    }
}

#[test]
fn a_delta_net_goes_back_without_a_copy_and_each_length_is_planned_once() {
    let _cores = cores();
    for path in [stand_in("qwen3.5-35b-a3b"), stand_in("qwen3-next-80b-a3b")] {
        let model = load_with_best_kernels(&path);
        let mut context = Context::new(&model, &settings(512)).unwrap();
        context.find_state_layout().unwrap();
        context.decode(&[1; 20], 1, &NEVER).unwrap();
        let mut length = 20;
        let plans = [(); 3].map(|()| {
            for guesses in 0..=MOST_DRAFT_TOKENS {
                assert!(context.decode_guesses(&vec![2; 1 + guesses], guesses, &NEVER).unwrap(), "{guesses}");
                length += 1 + guesses / 4;
                assert!(context.truncate(length));
            }
            context.plans_made()
        });
        // The first round grows the memory that the plans share.
        assert_eq!(plans[1], plans[2]);
    }
}

#[test]
fn a_draft_model_changes_nothing() {
    let _cores = cores();
    for name in ["llama", "gpt-oss", "qwen35"] {
        assert_unchanged(name, with(Speculation::Draft, Some(name)), greedy);
    }
}

#[test]
fn prediction_heads_change_nothing() {
    let _cores = cores();
    assert_unchanged("heads/qwen35", with(Speculation::Mtp, None), greedy);
    assert_unchanged(
        "heads/qwen35",
        EngineSpec { with_heads: true, ..with(Speculation::Auto, None) },
        greedy,
    );
    assert_unchanged("heads/gemma4", with(Speculation::Mtp, Some("heads/assistant")), greedy);
}

//! Needs Hugging Face on its first run, and keeps the model in the user's cache.

use numaserve_llama::Model;
use numaserve_models::ModelSource;

#[test]
fn a_real_checkpoint_is_downloaded_and_imported() {
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse().unwrap();
    let path = source.resolve().unwrap();
    let model = Model::load(&path, None).unwrap();
    assert_eq!(model.trained_context(), 8192);
    assert_eq!(model.tokenize("<|im_start|>Hello world", true, true).unwrap(), [1, 19556, 905]);
    assert!(model.ends_generation(2));
    assert_eq!(source.resolve().unwrap(), path);
}

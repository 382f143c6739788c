use std::num::NonZeroUsize;

use numaserve_protocol::{KernelChoice, Speculation};

use super::*;

const VERSION_1: &str = include_str!("../../tests/fixtures/config-v1.toml");

fn resolve(text: &str, mut arguments: ServeArguments) -> Result<Config, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    arguments.sources.config = Some(file.path().into());
    Config::resolve(arguments, Secrets::Read(&Credentials::default()))
}

fn naming(model: &str) -> ServeArguments {
    ServeArguments { sources: Sources { model: Some(model.into()), config: None }, ..Default::default() }
}

#[test]
fn version_1_opens_whole_however_it_was_saved() {
    let shouted = VERSION_1.replace("avx2", "AVX2").replace("strict", "Strict").replace("low", "Low");
    let from_windows = format!("\u{feff}{}", shouted.replace('\n', "\r\n\r\n"));
    for text in [VERSION_1, &from_windows] {
        let Config {
            listen,
            queue,
            keys,
            share_prompt_cache,
            prompt_cache_disk,
            drain,
            supervision,
            models,
            ..
        } = resolve(text, ServeArguments::default()).unwrap();
        assert_eq!((listen.as_str(), drain.as_secs(), share_prompt_cache), ("127.0.0.1:9000", 13, true));
        assert_eq!(queue, Limits { places: 7, bytes: 3 << 20, max_wait: Duration::from_secs(11) });
        assert_eq!(
            prompt_cache_disk,
            Some(DiskSpec { folder: "/var/cache/numaserve".into(), bytes: 5 << 20 })
        );
        let keys = keys.iter().map(|key| {
            (
                key.name.as_str(),
                key.secret.as_str(),
                key.weight,
                key.is_background,
                key.cache_group.as_deref(),
            )
        });
        assert_eq!(
            Vec::from_iter(keys),
            [("batch", "first", 2.5, true, Some("team")), ("agents", "second", 1.0, false, None)]
        );
        let [placement_check, stall] = [17, 19].map(Duration::from_secs);
        assert_eq!(supervision, Supervision { placement: Placement::Strict, placement_check, stall });
        assert_eq!(models[0].names, ["chat", "gpt-4o", "org/repo", "org/repo:Q4_K_M"]);
        let EngineConfig { spec, draft_model, .. } = &models[0].engine;
        assert_eq!(
            (spec.kernels, spec.kv_cache.name(), spec.batch_tokens),
            (KernelChoice::Baseline, "q8_0", Some(128))
        );
        assert_eq!((spec.speculation, spec.draft_tokens), (Some(Speculation::Mtp), Some(4)));
        assert_eq!(draft_model.as_ref().unwrap().name(), "org/heads");
        assert_eq!(spec.projector, Some("models/mmproj.gguf".into()));
        let runtime = models[2].engine.spec.runtime.as_ref().unwrap();
        assert_eq!(
            (runtime.program.to_str(), &runtime.arguments[..]),
            (Some("bin/llama-server"), &["-rtr".into()][..])
        );
        let chat = serde_json::json!({
            "template": "{{ style }}\n{{ messages }}",
            "reasoning": {"reasoning_effort": "low", "reasoning_budget": 23, "chat_template_kwargs": {"style": "brief"}},
        });
        assert_eq!(serde_json::json!(models[1].chat), chat);
        let [replicas, context, threads, prefill_threads] = [2, 4096, 3, 5].map(NonZeroUsize::new);
        let (nodes, cpus) = (Some(vec![0, 1]), Some(vec![0, 1, 2, 40]));
        assert_eq!(
            models[0].overrides,
            Overrides {
                replicas,
                context,
                prompt_cache_bytes: Some(9 << 20),
                nodes,
                cpus,
                threads,
                prefill_threads,
                never_lends: false,
                never_splits: false,
            }
        );
        assert_eq!(
            (&models[1].names[..], &models[1].overrides),
            (&["org/other".into()][..], &Overrides::default())
        );
    }
}

#[test]
fn version_1_says_how_clients_are_met() {
    let config =
        resolve(&VERSION_1.replace("json", "JSON").replace("https", "HTTPS"), ServeArguments::default())
            .unwrap();
    assert_eq!(
        (config.agent_listen.as_deref(), config.log_format),
        (Some("127.0.0.1:9001"), LogFormat::Json)
    );
    assert_eq!(config.cors_origins, ["https://chat.example.com", "http://localhost:3000"]);
    assert_eq!(
        (config.max_connections, config.client_timeout.as_secs(), config.drain_notice.as_secs()),
        (29, 31, 37)
    );
}

#[test]
fn every_shipped_config_loads_and_names_a_model() {
    let examples = std::fs::read_dir("../config").unwrap().map(|file| file.unwrap().path());
    let files = Vec::from_iter(examples.chain(["../deploy/debian/numaserve.toml".into()]));
    for file in &files {
        let config = resolve(&std::fs::read_to_string(file).unwrap(), ServeArguments::default());
        assert!(!config.unwrap().models.is_empty(), "{file:?}");
    }
    assert!(files.len() >= 5);
}

#[test]
fn the_shipped_example_holds_the_defaults() {
    let example = resolve(include_str!("../../../config/numaserve.toml"), ServeArguments::default()).unwrap();
    let settings = |config: Config| {
        let Config { listen, queue, share_prompt_cache, drain, supervision, models, .. } = config;
        let clients = (config.cors_origins, config.max_connections, config.client_timeout, config.log_format);
        (
            listen,
            queue,
            share_prompt_cache,
            drain,
            supervision,
            models[0].engine.spec.kernels,
            models[0].defaults.clone(),
            clients,
        )
    };
    assert_eq!(settings(example), settings(resolve("", naming("org/repo")).unwrap()));
}

#[test]
fn a_flag_overrides_every_table_and_a_model_the_first() {
    let flags = ModelFlags { kernels: Some(Kernels::Off), ..Default::default() };
    let built_in_only =
        VERSION_1.replace("[[model]]\nsource = \"org/third\"", "").replace("\nruntime", "\n#");
    let config =
        resolve(&built_in_only, ServeArguments { queue: Some(0), flags, ..naming("org/new") }).unwrap();
    assert_eq!((config.queue.places, config.queue.max_wait.as_secs()), (0, 11));
    let models: Vec<_> =
        config.models.iter().map(|model| (model.source.name(), model.engine.spec.kernels)).collect();
    assert_eq!(models, [("org/new".into(), KernelChoice::Off), ("org/other".into(), KernelChoice::Off)]);
}

#[test]
fn a_name_that_was_given_wins_over_one_that_a_source_implies() {
    let text = "[[model]]\nsource = 'a/b'\nname = 'first'\n[[model]]\nsource = 'a/b'";
    let models = resolve(text, ServeArguments::default()).unwrap().models;
    assert_eq!([&models[0].names, &models[1].names], [&["first"], &["a/b"]]);
}

#[test]
fn a_mistake_is_one_line_with_its_place_and_its_fix() {
    for (text, expected) in [
        ("\nQueu = 4", ":2: unknown key `Queu`; the nearest is `queue`"),
        ("[[model]]\nsource = 'a/b'\ncontxt = 1", ":3: unknown key `contxt`; the nearest is `context`"),
        ("[[model]]\nreplicas = 0", ":2: invalid value: integer `0`, expected a whole number above 0"),
        ("[[model]]\nkernels = 'gpu'", ":2: unknown kernels \"gpu\"; use"),
        ("[model]\nsource = 'a/b'", ":1: a model is a [[model]] table"),
        ("[[model]]\n[[model]]", ":2: this [[model]] table lacks `source"),
        (
            "[[model]]\nsource = 'a/b'\n[[model]]\nsource = 'c/d'\naliases = ['A/B']",
            "two models are called `A/B`",
        ),
        ("[[model]]\nsource = 'a/b'\nname = ''", "cannot be blank"),
        ("[[model]]\naliases = 'x'", ":2: `aliases` is a list"),
        ("[[model]]\ncpus = '9-3'", ":2: expected indexes below 8192"),
        ("[[model]]\ncpus = '0-99999999999'", ":2: expected indexes below 8192"),
        ("[[model]]\nnodes = [-1]", ":2: expected indexes"),
        ("[[model]]\nnodes = []", ":2: expected indexes"),
        ("placement = 'loose'", ":1: unknown placement"),
        ("stall_seconds = 0", ":1: invalid value: integer `0`, expected a whole number above 0"),
        ("\n[[key]]\nname = 'a'", ":2: the key \"a\" needs either `secret` or `secret_file`"),
        ("[[key]]\nname = 'a'\nsecret = '777 7'", ":1: the secret of \"a\" must be one word"),
        ("[[key]]\nname = 'a'\nsecret = 777", ":3: a value here is of the wrong kind"),
        ("[[key]]\nname = 'a'\nsecret = sk777", ":3: "),
        ("[[key]]\nname = 'a'\nsecret_file = '/dev/zero'", "must be one word"),
        ("[[key]]\nname = 'a'\nsecret_file = 'nowhere'", "cannot read the secret in nowhere"),
        ("[[key]]\nname = 'a'\nsecret = '777'\nweight = nan", "must be from 0.001 to 1000"),
        ("key = [{name = 'a', secret = '777'}, {name = 'b', secret = '777'}]", "or the secret of \"a\""),
        ("key = '777'", ":1: a key is a [[key]] table"),
        ("key = ['777']", ":1: a key is a [[key]] table"),
        ("[key]\nname = 'a'", ":1: a key is a [[key]] table"),
        ("cors_origins = ['*']", ":1: with no keys, `*` would let every web page"),
        ("cors_origins = ['example.com']", ":1: \"example.com\" is not an origin"),
        ("cors_origins = ['https://a.example.com/chat']", "is not an origin"),
        ("cors_origins = 'https://example.com'", ":1: `cors_origins` is a list"),
        ("\ntls_key_file = 'a'", ":2: TLS needs both"),
        ("log_format = 'xml'", ":1: unknown log format"),
        ("version = 2", ":1: this release reads version 1, not 2"),
        ("queue = 1\nlisten = 127.0.0.1:80", ":2: "),
        ("[[model]]\n[[model]]\nsource = 'a/b'", "no model was given"),
    ] {
        let message = resolve(text, ServeArguments::default()).err().expect(text).to_string();
        assert!(message.contains(expected) && !message.contains('\n'), "{text:?} gave {message:?}");
        assert!(!message.contains("777"), "{message:?} holds a secret");
    }
}

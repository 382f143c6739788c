use super::*;

const VERSION_1: &str = include_str!("../../tests/fixtures/config-v1.toml");

fn resolve(text: &str, arguments: ServeArguments) -> Result<Config, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Config::resolve(ServeArguments { config: Some(file.path().into()), ..arguments })
}

#[test]
fn version_1_opens_whole_however_it_was_saved() {
    let from_windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n\r\n").replace("avx2", "AVX2"));
    for text in [VERSION_1, &from_windows] {
        let Config { listen, queue, max_wait, drain, model } =
            resolve(text, ServeArguments::default()).unwrap();
        assert_eq!(
            (listen.as_str(), queue, max_wait.as_secs(), drain.as_secs()),
            ("127.0.0.1:9000", 7, 11, 13)
        );
        assert_eq!(model.names, ["chat", "org/repo", "org/repo:Q4_K_M"]);
        assert_eq!((model.replicas, model.context), (NonZeroUsize::new(2), NonZeroUsize::new(4096)));
        assert_eq!(model.kernels, KernelChoice::Avx2);
    }
}

#[test]
fn the_shipped_example_holds_the_defaults() {
    let example = resolve(include_str!("../../../config/numaserve.toml"), ServeArguments::default()).unwrap();
    let bare = resolve("", ServeArguments { model: Some("org/repo".into()), ..Default::default() }).unwrap();
    let settings =
        |config: Config| (config.listen, config.queue, config.max_wait, config.drain, config.model.kernels);
    assert_eq!(settings(example), settings(bare));
}

#[test]
fn a_flag_overrides_the_file() {
    let arguments = ServeArguments { queue: Some(0), kernels: Some(Kernels::Off), ..Default::default() };
    let config = resolve(VERSION_1, arguments).unwrap();
    assert_eq!((config.queue, config.model.kernels, config.max_wait.as_secs()), (0, KernelChoice::Off, 11));
}

#[test]
fn a_mistake_is_one_line_with_its_place_and_its_fix() {
    for (text, expected) in [
        ("\nQueu = 4", ":2: unknown key `Queu`; the nearest is `queue`"),
        ("[[model]]\nsource = 'a/b'\ncontxt = 1", ":3: unknown key `contxt`; the nearest is `context`"),
        ("[[model]]\nreplicas = 0", ":2: invalid value: integer `0`, expected a whole number above 0"),
        ("[[model]]\nkernels = 'gpu'", ":2: unknown kernels \"gpu\"; use"),
        ("[model]\nsource = 'a/b'", ":1: a model is a [[model]] table"),
        ("[[model]]\n[[model]]", ":2: a daemon serves one model"),
        ("version = 2", ":1: this release reads version 1, not 2"),
        ("queue = 1\nlisten = 127.0.0.1:80", ":2: "),
        ("queue = 1", "no model was given"),
    ] {
        let message = resolve(text, ServeArguments::default()).err().expect(text).to_string();
        assert!(message.contains(expected) && !message.contains('\n'), "{text:?} gave {message:?}");
    }
}

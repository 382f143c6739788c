use super::{Metadata, write_header};
use crate::testing::{Home, assert_refused, gguf, gguf_part};

#[test]
fn a_whole_file_is_accepted_and_every_truncation_refused() {
    let (home, bytes) = (Home::new(), gguf());
    let path = home.write("a.gguf", &bytes);
    assert_eq!(home.resolve_local("a.gguf").unwrap(), path);
    for length in 4..bytes.len() {
        home.write("a.gguf", &bytes[..length]);
        assert_refused(home.resolve_local("a.gguf"), "is truncated");
    }
}

#[test]
fn a_huge_number_anywhere_in_the_header_gives_no_panic_and_no_passing_error() {
    let (home, bytes) = (Home::new(), gguf());
    let mut refused = 0;
    for position in 0..bytes.len() - 256 {
        let mut damaged = bytes.clone();
        damaged[position..position + 8].fill(0xff);
        home.write("a.gguf", damaged);
        if let Err(error) = home.resolve_local("a.gguf") {
            assert!(error.is_permanent(), "{error}");
            refused += 1;
        }
    }
    assert!(refused > 150, "{refused}");
}

#[test]
fn what_is_not_a_model_is_told_apart() {
    let home = Home::new();
    let mut weightless = Vec::new();
    write_header(&mut weightless, &Metadata::default(), &[]).unwrap();
    for (bytes, words) in [
        (&b""[..], "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!doctype html>", "is not a GGUF"),
        (b"GGUF\x01\0\0\0", "GGUF version 1"),
        (&weightless, "holds no weights"),
    ] {
        home.write("models/a.gguf", bytes);
        assert_refused(home.resolve_local("models/a.gguf"), words);
    }
    assert_refused(home.resolve_local("models"), "models/a.gguf");
    assert_refused(home.resolve_local("models/a.gguf:Q4_0"), "leave out `:Q4_0`");
    assert_refused(home.resolve_local("two\nlines.gguf"), "does not exist");
    assert_refused(home.resolve_offline("models/foo.gguf"), "does not exist");
    assert_refused(home.resolve_offline("./foo"), "does not exist");
}

#[test]
fn a_split_model_needs_all_its_parts_and_loads_from_the_first() {
    let home = Home::new();
    let [first, second] = ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"];
    let path = home.write(first, gguf_part(0, 2));
    assert_refused(home.resolve_local(first), "a-00002-of-00002.gguf` is missing");
    home.write(second, &gguf_part(1, 2)[..300]);
    assert_refused(home.resolve_local(first), "a-00002-of-00002.gguf` is truncated");
    home.write(second, gguf_part(0, 2));
    assert_refused(home.resolve_local(first), "not part 2 of 2");
    home.write(second, gguf_part(1, 2));
    assert_eq!(home.resolve_local(first).unwrap(), path);
    assert_eq!(home.resolve_local(second).unwrap(), path);
    home.write("renamed.gguf", gguf_part(0, 2));
    assert_refused(home.resolve_local("renamed.gguf"), "one of 2 parts");
}

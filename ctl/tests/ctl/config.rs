use proptest::prelude::*;
use usmpool_ctl::*;

use crate::fixture::{assert_fails, seeded};

fn pairs(text: &str) -> Vec<String> {
    let settings = parse_config(text).unwrap();
    settings
        .iter()
        .map(|it| format!("{}<{}>", it.path, it.value))
        .collect()
}

#[test]
fn a_string_means_the_same_however_it_was_saved() {
    for text in [
        "a.b=1;c=64 KiB",
        " a.b = 1 ; c = 64 KiB ; ",
        "a.b=1,c=64 KiB",
        "\u{feff}a.b=1\r\n\r\nc=64 KiB\r\n",
        "# sizes; x=1\ra.b=1\rc=64 KiB",
        "# sizes; it's = fine\na.b=1 # one; x=2\n\tc='64 KiB' # quoted",
        "\"a.b=1;c=64 KiB\"",
        "a.b=\"1\";;c=\"64 KiB\"",
    ] {
        assert_eq!(pairs(text), ["a.b<1>", "c<64 KiB>"], "{text:?}");
    }
    assert!(pairs(" ;\n# nothing").is_empty());
}

#[test]
fn quotes_and_ids_keep_special_characters() {
    assert_eq!(
        pairs("f='a;b, #c=d'; pool.#3.x=a#b; e="),
        ["f<a;b, #c=d>", "pool.#3.x<a#b>", "e<>"]
    );
}

#[test]
fn mistakes_name_their_line_and_cause() {
    for (text, words) in [
        ("a=1\nb", "line 2: expected PATH=VALUE, found \"b\""),
        ("=1", "expected PATH=VALUE"),
        ("a=1 b=2", "put \";\" between settings"),
        ("a=1,5G", "a comma splits"),
        ("a='1", "no closing quote"),
        ("a='1' 2", "after the quoted value"),
        ("\u{1b}[2J", "\\u{1b}[2J"),
    ] {
        assert_fails(parse_config(text), words);
    }
}

#[test]
fn the_longest_string_is_read_and_a_longer_one_is_refused() {
    let longest = "a=1;".repeat(MAX_CONFIG_BYTES / 4);
    assert_eq!(parse_config(&longest).unwrap().len(), MAX_CONFIG_BYTES / 4);
    assert_fails(parse_config(&(longest + " ")), "the most is 1048576");
    assert!(
        configure(&format!("pool.*.{}=1", "x".repeat(1 << 19)))
            .unwrap_err()
            .to_string()
            .len()
            < 400
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_quoted_value_arrives_whole(value in "[^'\r\n]*") {
        prop_assert_eq!(&parse_config(&format!("a='{value}';b=1")).unwrap()[0].value, &value);
    }

    #[test]
    fn joined_settings_parse_back_on_their_lines(text in "(\n*[ab]=['\"]?[x;# '\"]{0,4}[;\n]){1,3}") {
        if let Ok(settings) = parse_config(&text) {
            prop_assert_eq!(parse_config(&join_config(&settings)).unwrap(), settings);
        }
    }

    #[test]
    fn no_setting_has_an_empty_path(text in "[a=;,'\" #\r\n\u{feff}é1]{0,24}") {
        prop_assert!(parse_config(&text).into_iter().flatten().all(|it| !it.path.is_empty()));
    }
}

use std::time::Duration;

use proptest::prelude::*;
use usmpool_ctl::*;

use crate::fixture::seeded;

#[test]
fn sizes_are_read_as_people_type_them() {
    for text in [
        "65536",
        "64K",
        "64k",
        "64 KiB",
        "64kib",
        " 64\u{a0}KB ",
        "65_536",
        "65536 B",
        "0.0625M",
    ] {
        assert_eq!(parse_size(text), Some(65536), "{text:?}");
    }
    assert_eq!(parse_size("1.5GiB"), Some(3 << 29));
    assert_eq!(parse_size(".5g"), Some(1 << 29));
    assert_eq!(parse_size("18446744073709551615"), Some(u64::MAX));
}

#[test]
fn doubtful_sizes_are_refused() {
    let too_large = ["16EiB", "18446744073709551616", "99999999999999999999G"];
    for text in [
        "",
        "K",
        "-1",
        "1,024",
        "1.024",
        "1.5 B",
        "1.2.3G",
        "64X",
        "12 apples",
        "1 5G",
        "1G 2",
    ]
    .iter()
    .chain(&too_large)
    {
        assert_eq!(parse_size(text), None, "{text:?}");
    }
}

#[test]
fn other_types_take_their_usual_spellings() {
    let millis = |count| Some(Value::Duration(Duration::from_millis(count)));
    let choice = Type::Choice(vec!["first-in", "last-in"]);
    let limit = Type::Optional(Box::new(Type::Size));
    let cases = [
        (&Type::Bool, "ON", Some(Value::Bool(true))),
        (&Type::Bool, "0", Some(Value::Bool(false))),
        (&Type::Bool, "maybe", None),
        (&Type::Count, "1_000", Some(Value::Count(1000))),
        (&Type::Count, "-2", None),
        (&Type::Duration, "1.5s", millis(1500)),
        (&Type::Duration, "250 MS", millis(250)),
        (&Type::Duration, "2min", millis(120_000)),
        (&Type::Duration, "0", millis(0)),
        (&Type::Duration, "10", None),
        (&choice, "Last_In", Some(Value::Text("last-in".into()))),
        (&choice, "last", None),
        (&limit, "None", Some(Value::None)),
        (&limit, "0", Some(Value::Size(0))),
        (&Type::Nothing, "1", None),
    ];
    for (ty, text, value) in cases {
        assert_eq!(ty.parse(text), value, "{text:?} as {ty}");
    }
}

#[test]
fn every_type_describes_itself() {
    let types = [
        Type::Nothing,
        Type::Bool,
        Type::Count,
        Type::Duration,
        Type::Text,
        Type::Choice(vec!["a", "b"]),
    ];
    assert_eq!(
        types.clone().map(|ty| ty.to_string()),
        ["-", "bool", "count", "duration", "text", "a, b"]
    );
    for (ty, word) in types.iter().zip([
        "no value",
        "on/off",
        "whole",
        "500ms",
        "text",
        "one of a, b",
    ]) {
        assert!(ty.accepts().contains(word), "{ty}");
    }
    assert_eq!(
        Type::Optional(Box::new(Type::Size)).to_string(),
        "size or none"
    );
}

#[test]
fn values_give_up_only_their_own_contents() {
    let values = [Value::Size(3), Value::Bool(true), Value::Text("x".into())];
    assert_eq!(values.each_ref().map(Value::as_u64), [Some(3), None, None]);
    assert_eq!(
        values.each_ref().map(Value::as_bool),
        [None, Some(true), None]
    );
    assert_eq!(
        values.each_ref().map(Value::as_str),
        [None, None, Some("x")]
    );
}

#[test]
fn bytes_are_shown_in_the_largest_unit() {
    let shown = [0, 1023, 65536, 3 << 29, u64::MAX].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "64 KiB", "1.50 GiB", "16.00 EiB"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_shown_value_parses_back(number: u64, on: bool) {
        for (ty, value) in [
            (Type::Size, Value::Size(number)),
            (Type::Count, Value::Count(number)),
            (Type::Bool, Value::Bool(on)),
            (Type::Duration, Value::Duration(Duration::from_nanos(number))),
            (Type::Optional(Box::new(Type::Duration)), Value::None),
        ] {
            prop_assert_eq!(ty.parse(&value.to_string()), Some(value));
        }
    }
}

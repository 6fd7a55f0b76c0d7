use usmpool_ctl::*;

use crate::fixture::*;

fn limit(toy: &Toy) -> Option<u64> {
    toy.get("limit").unwrap().as_u64()
}

#[test]
fn defaults_reach_later_objects_and_the_last_given_wins() {
    let _turn = alone();
    let earlier = create("ring", "a");
    configure("pool.*.limit=1; pool.ring.limit=2; pool.b.limit=3").unwrap();
    let later = [
        create("stack", "a"),
        create("ring", "a"),
        create("ring", "b"),
    ];
    assert_eq!(
        later.each_ref().map(|toy| limit(toy)),
        [Some(1), Some(2), Some(3)]
    );
    assert_eq!(limit(&earlier), None);
    configure("pool.*.limit=4").unwrap();
    assert_eq!(limit(&create("ring", "b")), Some(4));
    assert_eq!(
        limit(&create_with("ring", "b", "limit=5").unwrap()),
        Some(5)
    );
}

#[test]
fn a_parameter_for_everything_skips_kinds_without_it() {
    let _turn = alone();
    configure("pool.*.params.order=last-in; pool.named.params.slots=2").unwrap();
    assert_eq!(
        create("ring", "a").get("params.order").unwrap().as_str(),
        Some("last-in")
    );
    assert!(!create("stack", "a").has("params.order"));
    assert_fails(
        create_with("stack", "named", ""),
        "unknown path \"pool.named.params.slots\"",
    );
    assert_fails(create_with("stack", "a", "limt=1"), "unknown path \"limt\"");
}

#[test]
fn a_string_with_a_mistake_sets_nothing() {
    let _turn = alone();
    for (mistake, words) in [
        ("pool.*.limt=1", "did you mean \"pool.*.limit\"?"),
        ("pool.stakc.limit=1", "did you mean \"pool.stack.limit\"?"),
        ("pool.stack.params.slots=1", "unknown path"),
        ("pool.ring.params.order=any", "one of first-in, last-in"),
        ("pool.*.stats.held=1", "is read-only"),
        ("pool.#1.limit=1", "picks by id"),
        ("poll.*.limit=1", "did you mean \"pool.*.limit\"?"),
        ("log.lod=1", "did you mean \"log.loud\"?"),
        ("log.file=/forbidden", "no access"),
    ] {
        assert_fails(
            configure(&format!("pool.*.limit=1; log.loud=on; {mistake}")),
            words,
        );
        assert_eq!(limit(&create("ring", "a")), None, "{mistake}");
        assert_eq!(get("log.loud").unwrap(), Value::Bool(false), "{mistake}");
    }
}

#[test]
fn a_default_that_the_object_refuses_fails_its_creation() {
    let _turn = alone();
    configure("pool.*.limit=1G").unwrap();
    assert_fails(
        create_with("ring", "small", ""),
        "config, line 1: \"pool.*.limit\" was refused",
    );
    assert!(objects(POOL, ANY).is_empty());
}

#[test]
fn defaults_that_nothing_took_can_be_listed() {
    let _turn = alone();
    configure("pool.*.limit=1; pool.stack2.limit=2; pool.a.limit=3").unwrap();
    create("ring", "a");
    assert_eq!(unused_defaults(), ["pool.stack2.limit"]);
}

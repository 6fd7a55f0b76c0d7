use std::fs;

use usmpool_providers::ErrorKind;
use usmpool_providers::host::{Mempolicy, Memspace, Node, OsMemoryParams, Topology};

use crate::refusal;

/// Two sockets with DRAM (0, 1), fast memory on the first (2), large slow memory on the second (10),
/// and processors without memory (3), as the kernel would list them.
fn made_up() -> Topology {
    let root = tempfile::tempdir().unwrap();
    let nodes = [
        (0, 64, "0-7", &[0, 3][..], [100, 80], 80),
        (1, 64, "8-15", &[1], [100, 0], 90),
        (2, 16, "", &[0], [400, 400], 120),
        (3, 0, "16-17", &[], [0, 0], 0),
        (10, 512, "", &[1], [30, 10], 300),
    ];
    for (id, gibibytes, processors, initiators, [read, write], latency) in nodes {
        let node = root.path().join(format!("node{id}"));
        let class = node.join(if id == 1 {
            "access0/initiators"
        } else {
            "access1/initiators"
        });
        fs::create_dir_all(&class).unwrap();
        let meminfo = format!(
            "\nNode {id} MemTotal:  {} kB\nNode {id} MemFree:  1 kB\n",
            gibibytes << 20
        );
        fs::write(node.join("meminfo"), meminfo).unwrap();
        fs::write(node.join("cpulist"), format!("{processors}\n")).unwrap();
        for (name, figure) in [
            ("read_bandwidth", read),
            ("write_bandwidth", write),
            ("read_latency", latency),
        ] {
            fs::write(class.join(name), format!("{figure}\n")).unwrap();
        }
        for initiator in initiators {
            std::os::unix::fs::symlink(
                format!("../../../node{initiator}"),
                class.join(format!("node{initiator}")),
            )
            .unwrap();
        }
    }
    fs::write(root.path().join("online"), "0-3,10\n").unwrap();
    Topology::read_from(root.path()).unwrap()
}

fn ids(space: &Memspace) -> Vec<u32> {
    space.targets().iter().map(|target| target.id).collect()
}

#[test]
fn each_memspace_picks_its_nodes() {
    let topology = made_up();
    assert_eq!(
        (topology.nodes[0].capacity, topology.nodes[0].bandwidth),
        (64 << 30, Some(90))
    );
    assert_eq!(ids(&topology.host_all()), [0, 1, 2, 10]);
    assert_eq!(ids(&topology.highest_capacity()), [10, 0, 1, 2]);
    assert_eq!(ids(&topology.highest_bandwidth().unwrap()), [2, 1, 0]);
    assert_eq!(ids(&topology.lowest_latency().unwrap()), [0, 1]);
}

#[test]
fn without_firmware_figures_nothing_is_fastest() {
    let topology = Topology {
        nodes: vec![Node {
            has_processors: true,
            ..Node::new(0, 1 << 30)
        }],
    };
    assert_eq!(
        (topology.highest_bandwidth(), topology.lowest_latency()),
        (None, None)
    );
}

#[test]
fn a_memspace_and_a_policy_make_a_providers_settings() {
    let topology = made_up();
    let settings = |space: Memspace, policy| {
        space
            .params(policy)
            .map(|params| (params.policy, params.nodes))
            .unwrap()
    };
    assert_eq!(
        topology.host_all().params(None).unwrap(),
        OsMemoryParams::default()
    );
    assert_eq!(
        settings(topology.highest_capacity(), None),
        (Mempolicy::Bind, vec![10])
    );
    assert_eq!(
        settings(topology.host_all(), Some(Mempolicy::Preferred)),
        (Mempolicy::Preferred, vec![0, 1, 2, 10])
    );
    let mut small = topology.host_all();
    small.retain(|target| target.capacity < 100 << 30);
    assert_eq!(settings(small, None), (Mempolicy::Bind, vec![0, 1, 2]));
    assert_eq!(
        refusal(Memspace::default().params(None)),
        ErrorKind::InvalidArgument
    );
}

#[test]
fn a_memspace_is_a_set() {
    let topology = made_up();
    let mut space = topology.memspace(&[2, 0, 2]).unwrap();
    let first = space.targets()[0];
    assert_eq!(refusal(space.add(first)), ErrorKind::InvalidArgument);
    space.remove(first).unwrap();
    assert_eq!(refusal(space.remove(first)), ErrorKind::InvalidArgument);
    space.add(first).unwrap();
    assert_eq!(ids(&space), [0, 2]);
    assert_eq!(refusal(topology.memspace(&[7])), ErrorKind::InvalidArgument);
}

#[test]
fn this_machine_has_memory_and_processors() {
    let topology = Topology::read().unwrap();
    assert!(!topology.host_all().targets().is_empty());
    assert!(topology.nodes.iter().any(|node| node.has_processors));
    assert_eq!(
        refusal(Topology::read_from("no/such/directory")),
        ErrorKind::Unavailable
    );
}

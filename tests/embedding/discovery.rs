//! Providers by name.

use usmpool::discovery::{self, DeviceClass};
use usmpool::{Error, ErrorKind, MemoryKind, PoolHandle};
use usmpool_rig::Driver;

fn refusal(name: &str) -> Error {
    discovery::open(name).expect_err(name)
}

#[test]
fn the_providers_that_need_no_driver_open_anywhere() {
    let sim = discovery::open("sim").unwrap();
    assert_eq!(
        (sim.info().total_memory, sim.virtual_granularity()),
        (80 << 30, None)
    );
    assert!(
        discovery::open("sim-virtual")
            .unwrap()
            .virtual_granularity()
            .is_some()
    );
    assert!(discovery::open("host").unwrap().info().host_accessible);
}

#[test]
fn a_name_is_taken_as_people_type_it() {
    for name in ["sim-virtual:0", "SIM_Virtual", " sim-virtual : 0\n"] {
        assert!(
            discovery::open(name)
                .unwrap()
                .virtual_granularity()
                .is_some(),
            "{name:?}"
        );
    }
}

#[test]
fn a_wrong_name_says_what_would_be_right() {
    for (name, kind, hint) in [
        ("simulator", ErrorKind::InvalidArgument, "sim, sim-virtual"),
        ("", ErrorKind::InvalidArgument, "host"),
        ("sim:first", ErrorKind::InvalidArgument, "number"),
        ("sim:-1", ErrorKind::InvalidArgument, "number"),
        ("host:1", ErrorKind::Unavailable, "found 1"),
    ] {
        let error = refusal(name);
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains(hint), "{error}");
    }
}

#[test]
fn every_driver_lists_its_devices_or_says_why_not() {
    let reports = discovery::drivers();
    let names: Vec<_> = reports.iter().map(|report| report.driver).collect();
    assert_eq!(names, ["cuda", "level-zero", "opencl", "host", "sim"]);
    for report in reports {
        if let Err(why) = report.devices {
            assert_eq!(refusal(report.driver).to_string(), why.to_string());
        }
    }
    assert_ne!(discovery::best().unwrap().info().backend, "sim");
}

#[test]
#[ignore = "needs a driver"]
fn every_listed_provider_opens_and_the_best_is_a_gpu() {
    let driver = Driver::require();
    let reports = discovery::drivers();
    driver.assert_loaded();
    let of_rig = reports
        .iter()
        .filter(|report| matches!(report.driver, "level-zero" | "opencl"));
    let devices: Vec<_> = of_rig
        .flat_map(|report| report.devices.iter().flatten())
        .collect();

    let (count, class) = match driver.name() {
        "pocl" | "intel-cpu" => (1, DeviceClass::Other),
        "neo-integrated" => (2, DeviceClass::Integrated),
        "neo-dual" => (4, DeviceClass::Discrete),
        _ => (2, DeviceClass::Discrete),
    };
    assert_eq!(devices.len(), count, "{devices:?}");
    for device in devices {
        assert!(
            device.class == class && device.memory > 0 && device.providers.len() >= 2,
            "{device:?}"
        );
        for name in &device.providers {
            let pool = PoolHandle::arena(&discovery::open(name).unwrap()).unwrap();
            assert!(pool.allocate(1000).unwrap().size() >= 1000, "{name}");
        }
    }

    assert_eq!(
        discovery::open("opencl").unwrap().info().kind,
        MemoryKind::Device
    );
    if reports[0].devices.is_err() {
        assert_eq!(
            discovery::best_name(),
            if driver.is_neo() {
                "level-zero"
            } else {
                "host"
            }
        );
    }
}

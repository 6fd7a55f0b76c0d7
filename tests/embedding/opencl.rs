//! The pool set of an OpenCL context.

use usmpool::opencl::{self, OpenClContext, OpenClMemory, OpenClProvider};
use usmpool::{ErrorKind, PoolHandle, PoolSet, Pooling};
use usmpool_rig::Driver;

#[test]
#[ignore = "needs a driver"]
fn a_set_uses_usm_where_there_is_some_and_else_svm() {
    use OpenClMemory::*;
    let driver = Driver::require();
    let device = &opencl::devices().unwrap()[0];
    let context = OpenClContext::new(device).unwrap();
    driver.assert_loaded();
    let set = PoolSet::builder()
        .pooling(Pooling::Driver)
        .opencl(std::slice::from_ref(&context))
        .unwrap();

    let memory_of = |pool: &PoolHandle| {
        drop(pool.allocate(1000).unwrap());
        assert!(pool.stats().cached > 0);
        pool.provider()
            .backend::<OpenClProvider>()
            .unwrap()
            .memory()
    };
    let pools = [
        set.host(),
        set.device(&context),
        set.shared(&context),
        set.shared_read_only(&context),
    ];
    let expected = match driver.name() {
        "pocl" => [SvmFine, SvmCoarse, SvmFine, SvmFine],
        _ => [UsmHost, UsmDevice, UsmShared, UsmShared],
    };
    assert_eq!(pools.map(|pool| memory_of(pool.unwrap())), expected);
    assert_eq!(set.pools().count(), 3);
    assert_eq!(
        set.enable_peer_access(&context, &context)
            .unwrap_err()
            .kind(),
        ErrorKind::Unsupported
    );

    for wrong in [vec![], vec![context, OpenClContext::new(device).unwrap()]] {
        assert_eq!(
            PoolSet::builder().opencl(&wrong).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
}

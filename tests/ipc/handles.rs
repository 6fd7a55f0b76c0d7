use usmpool::host::OsMemory;
use usmpool::sim::{SimConfig, SimDevice};
use usmpool::{
    Address, ArenaParams, ErrorKind, MemoryKind, PoolHandle, PoolKind, ProviderHandle, ipc,
};

use crate::{pool_on, read, shared_provider, write};

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let provider = shared_provider();
    let block = pool_on(&provider, PoolKind::Arena).allocate(100).unwrap();
    let handle = ipc::export(block.address()).unwrap();
    assert_eq!(handle.len(), ipc::handle_size(&provider).unwrap());
    let importer = ipc::Importer::new(&provider);
    // With the allocation in the cache, nothing but the handle's own checks can refuse.
    let _opened = importer.open(&handle).unwrap();
    let refusal = |bytes: &[u8]| importer.open(bytes).unwrap_err().kind();
    for length in 0..handle.len() {
        assert_eq!(refusal(&handle[..length]), ErrorKind::InvalidArgument);
    }
    assert_eq!(
        refusal(&[&handle[..], &[0]].concat()),
        ErrorKind::InvalidArgument
    );
    for bit in 0..handle.len() * 8 {
        let mut corrupt = handle.clone();
        corrupt[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(refusal(&corrupt), ErrorKind::InvalidArgument);
        assert_eq!(
            ipc::declared_len(&corrupt).is_err(),
            bit / 8 < ipc::HEADER_LEN
        );
    }
    assert_eq!(importer.mapped(), 1);
}

#[test]
fn a_handle_that_outlived_its_provider_is_refused() {
    let handle = ipc::export(
        pool_on(&shared_provider(), PoolKind::Proxy)
            .allocate(100)
            .unwrap()
            .address(),
    )
    .unwrap();
    let error = ipc::Importer::new(&shared_provider())
        .open(&handle)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_stale_handle_never_shows_a_later_allocation() {
    let provider = shared_provider();
    let pool = pool_on(&provider, PoolKind::Proxy);
    let stale = ipc::export(pool.allocate(4096).unwrap().address()).unwrap();
    let block = pool.allocate(4096).unwrap();
    write(block.address(), 7);
    let importer = ipc::Importer::new(&provider);
    assert_eq!(read(importer.open(&stale).unwrap().address()), 0);
    assert_eq!(
        read(
            importer
                .open(&ipc::export(block.address()).unwrap())
                .unwrap()
                .address()
        ),
        7
    );
}

#[test]
fn only_pooled_memory_of_a_provider_with_ipc_is_exported() {
    assert_eq!(
        ipc::export(Address::new(0xbad).unwrap())
            .unwrap_err()
            .kind(),
        ErrorKind::InvalidPointer
    );
    let private = ProviderHandle::new(OsMemory::new()).unwrap();
    let block = pool_on(&private, PoolKind::Arena).allocate(100).unwrap();
    assert_eq!(
        ipc::export(block.address()).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    assert_eq!(
        ipc::handle_size(&private).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    assert_eq!(
        ipc::Importer::new(&private).open(&[]).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

#[test]
fn virtual_memory_is_refused_with_the_remedy() {
    let device = SimDevice::new(SimConfig {
        virtual_memory: true,
        ..SimConfig::with_capacity(1 << 30)
    });
    let params = ArenaParams {
        virtual_memory: Some(true),
        ..ArenaParams::default()
    };
    let pool = PoolHandle::builder(&device.handle(MemoryKind::Device).unwrap())
        .arena(params)
        .unwrap();
    let error = ipc::export(pool.allocate(8 << 20).unwrap().address()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("exportable"),
        "{error}"
    );
}

#[test]
fn opened_memory_is_found_and_closed_by_any_address_in_it() {
    let provider = shared_provider();
    let block = pool_on(&provider, PoolKind::Proxy).allocate(8192).unwrap();
    let importer = ipc::Importer::with_params(
        &provider,
        ipc::ImporterParams {
            tag: 9,
            ..Default::default()
        },
    );
    let handle = ipc::export(block.address().offset(100)).unwrap();
    assert_eq!(importer.open(&handle).unwrap().available(), 8092);
    let address = importer.open_raw(&handle).unwrap();
    let info = ipc::opened_at(address.offset(8000)).unwrap();
    assert_eq!(
        (
            info.allocation.address.offset(100),
            info.allocation.size,
            info.tag
        ),
        (address, 8192, 9)
    );
    // SAFETY: nothing uses the mapping.
    let close = |address| unsafe { ipc::close(address) }.map_err(|error| error.kind());
    assert_eq!(close(block.address()), Err(ErrorKind::InvalidPointer));
    assert_eq!(close(address.offset(1)), Ok(()));
    assert_eq!(close(address), Err(ErrorKind::InvalidPointer));
    assert!(ipc::opened_at(address).is_none());
}

#[test]
fn a_close_by_address_never_ends_the_use_of_an_opened() {
    let provider = shared_provider();
    let block = pool_on(&provider, PoolKind::Proxy).allocate(8192).unwrap();
    let (importer, handle) = (
        ipc::Importer::new(&provider),
        ipc::export(block.address()).unwrap(),
    );
    let opened = importer.open(&handle).unwrap();
    let address = importer.open_raw(&handle).unwrap();
    // SAFETY: nothing uses the mapping through `address`.
    let closes = [(); 2].map(|()| unsafe { ipc::close(address) }.is_ok());
    assert_eq!(closes, [true, false]);
    importer.trim();
    assert_eq!(importer.mapped(), 1);
    drop(opened);
    importer.trim();
    assert_eq!(importer.mapped(), 0);
}

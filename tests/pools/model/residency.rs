//! The steps that change where memory is: overflow, moving it back, and suspension.

use usmpool::{Contents, ErrorKind, MemoryKind, PoolHandle};

use super::op::Suspension;
use super::{Model, Op};

impl Model {
    pub(super) fn set_overflow(&mut self, bytes: u64, squeeze: bool) {
        if self.device.is_none() {
            return;
        }
        let is_possible = bytes == 0 || self.pool.provider().info().kind == MemoryKind::Device;
        assert_eq!(self.pool.set_overflow(bytes).is_ok(), is_possible);
        if squeeze {
            self.set_limit(Some(self.pool.counters().held));
        }
    }

    fn set_limit(&mut self, bytes: Option<u64>) {
        let of_provider = false;
        self.step(Op::Limit { bytes, of_provider });
    }

    fn fail(&self, nth: u8) {
        if let Some(device) = self.device.as_ref().filter(|_| nth != 0) {
            device.fail_nth_call(nth.into(), ErrorKind::Driver);
        }
    }

    fn check_contents(&self) {
        for &address in self.live.keys() {
            self.check_marks(address);
            self.check_lookups(address);
        }
    }

    pub(super) fn move_back(&mut self, fail_nth: u8) {
        if self.pool.counters().overflow == 0 {
            return;
        }
        // Half of the time there is room for everything.
        if fail_nth.is_multiple_of(2) {
            self.set_limit(None);
        }
        self.fail(fail_nth);
        let before = self.pool.counters().overflow;
        match self.call(|pool| unsafe { pool.move_back() }) {
            Ok(moved) => assert!(self.pool.counters().overflow + moved <= before),
            Err(error) => assert!(self.has_failed(), "{error}"),
        }
        self.stop_failures();
        self.pool.resume().unwrap();
        self.check_contents();
    }

    pub(super) fn suspend_and_resume(&mut self, suspension: Suspension) {
        let Some(device) = self.device.clone() else {
            return;
        };
        let contents = match suspension.discard {
            true => Contents::Discard,
            false => Contents::Save,
        };
        let suspend = |pool: &PoolHandle| unsafe { pool.suspend(contents) };
        let held = self.pool.counters().held;
        // The first suspension makes this provider, which is among the calls that can abort.
        let _ = self.pool.provider().host_memory();
        self.fail(suspension.fail_nth[0]);
        let outcome = self.call(suspend);
        self.stop_failures();
        match outcome {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return assert!(!self.pool.is_suspended());
            }
            Err(error) => {
                assert!(self.has_failed(), "{error}");
                // Either call may follow a failure.
                if suspension.frees.is_multiple_of(2) {
                    suspend(&self.pool).unwrap();
                }
            }
            Ok(()) => assert!(self.pool.is_suspended()),
        }
        self.pool.check().unwrap();
        if self.pool.is_suspended() {
            let refusal = self.pool.allocate_raw(1, 0).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Suspended);
        }
        for block in 0..usize::from(suspension.frees) {
            if let Some(address) = self.pick(block * 7) {
                device.finish();
                unsafe { self.pool.free(address) }.unwrap();
                self.forget(address);
            }
        }

        // What the pool held may be above its limits, and it is entitled to that again.
        let provider = self.pool.provider().clone();
        let limits = (self.limit, provider.limit());
        provider.set_limit(None);
        self.pool.set_limit(suspension.is_short.then_some(held / 2));
        self.fail(suspension.fail_nth[1]);
        if let Err(error) = self.pool.resume() {
            assert!(self.has_failed() || suspension.is_short, "{error}");
            assert!(self.pool.is_suspended());
            self.pool.check().unwrap();
        }
        self.stop_failures();
        self.pool.set_limit(None);
        self.pool.resume().unwrap();
        self.pool.set_limit(limits.0);
        provider.set_limit(limits.1);
        for (&address, block) in self.live.iter().filter(|_| suspension.discard) {
            device.fill(address, block.usable, block.seed);
        }
        self.check_contents();
    }
}

//! The config string that opens a pool.

use std::ffi::c_char;

use usmpool::ctl::{Setting, join_config, parse_config};
use usmpool::{PoolHandle, PoolKind, ProviderBuilder, Result};

use crate::arguments::{invalid, text};

/// Begins the paths that belong to a pool's provider.
pub const PROVIDER_PREFIX: &str = "provider.";

/// A config string, sorted by what each setting is for. Of two values for one key the last wins.
#[derive(Default)]
pub struct Config {
    /// The provider's name in discovery.
    pub provider: Option<String>,
    kind: Option<String>,
    name: Option<String>,
    provider_settings: Vec<Setting>,
    pool_settings: Vec<Setting>,
}

impl Config {
    /// # Safety
    ///
    /// `config` is null or a C string.
    pub unsafe fn parse(config: *const c_char) -> Result<Self> {
        let mut sorted = Self::default();
        // SAFETY: the caller's promise.
        for mut setting in parse_config(unsafe { text(config, "the config") }?)? {
            match (&*setting.path, setting.path.strip_prefix(PROVIDER_PREFIX)) {
                ("provider", _) => sorted.provider = Some(setting.value),
                ("pool", _) => sorted.kind = Some(setting.value),
                ("name", _) => sorted.name = Some(setting.value),
                (_, Some(tail)) => {
                    setting.path = tail.to_owned();
                    sorted.provider_settings.push(setting);
                }
                (_, None) => sorted.pool_settings.push(setting),
            }
        }
        Ok(sorted)
    }

    /// The entry of `choices` that `provider` names, or `None` if it is not set.
    pub fn choose<T: Copy>(&self, choices: &[(&str, T)]) -> Result<Option<T>> {
        let find = |given: &String| {
            let wanted = given.to_ascii_lowercase().replace('_', "-");
            let found = choices.iter().find(|(name, _)| *name == wanted);
            found.map(|&(_, choice)| choice).ok_or_else(|| {
                let names = Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ");
                invalid(format_args!(
                    "provider is {given:?}; with these handles it is one of {names}"
                ))
            })
        };
        self.provider.as_ref().map(find).transpose()
    }

    /// Makes the provider and its pool.
    pub fn open(&self, mut provider: ProviderBuilder) -> Result<PoolHandle> {
        let kind = self
            .kind
            .as_deref()
            .map_or(Ok(PoolKind::Arena), str::parse)?;
        if let Some(name) = &self.name {
            provider = provider.name(name);
        }
        let provider = provider
            .config(join_config(&self.provider_settings))
            .build()?;
        let mut pool = PoolHandle::builder(&provider).config(join_config(&self.pool_settings));
        if let Some(name) = &self.name {
            pool = pool.name(name);
        }
        pool.kind(kind)
    }
}

//! What can go wrong with a path, a value or a config string.

use std::sync::Arc;

/// The result of a ctl call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Users' text is cut to this many characters in messages, and before it is compared with paths.
const MAX_QUOTED_CHARS: usize = 120;

/// Why a ctl call or a config string was refused. Nothing was changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing is at this path.
    #[error("unknown path {}{}", quote(path), suggest(nearest.as_deref()))]
    UnknownPath {
        /// The path as given.
        path: String,
        /// The most similar path that exists.
        nearest: Option<String>,
    },
    /// The path is well formed, but no live object matches its selector.
    #[error("no live {section} matches {}{}", quote(path), suggest(nearest.as_deref()))]
    NoObject {
        /// The section that was searched.
        section: String,
        /// The path as given.
        path: String,
        /// The same path on the live object with the most similar name.
        nearest: Option<String>,
    },
    /// A read needs one object, and the selector matches several.
    #[error(
        "{} matches {count} objects; pick one by name or id, as in {}",
        quote(path),
        quote(example)
    )]
    Ambiguous {
        /// The path as given.
        path: String,
        /// How many objects match.
        count: usize,
        /// A path that picks one of them.
        example: String,
    },
    /// The value does not fit the path's type.
    #[error(
        "{} is not a valid value for {}: it accepts {accepts}",
        quote(value),
        quote(path)
    )]
    BadValue {
        /// The path as given.
        path: String,
        /// The value as given.
        value: String,
        /// What would be accepted.
        accepts: String,
    },
    /// The path exists, but cannot be read, set or run as asked.
    #[error("{} {}", quote(path), access.explanation())]
    WrongVerb {
        /// The path as given.
        path: String,
        /// What the path allows.
        access: crate::Access,
    },
    /// The object itself refused the value or the action.
    #[error("{} was refused: {reason}", quote(path))]
    Refused {
        /// The path as given.
        path: String,
        /// The object's own error, which can be downcast.
        reason: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A config string is malformed or too long.
    #[error("{0}")]
    Syntax(String),
    /// A setting of a config string failed.
    #[error("{origin}, line {line}: {cause}")]
    Config {
        /// `USMPOOL_CONF` or `config`.
        origin: &'static str,
        /// The line within the string, from 1.
        line: usize,
        /// What is wrong with the setting.
        cause: Box<Error>,
    },
}

impl Error {
    /// An [`Error::UnknownPath`] that names the candidate nearest to `path`.
    pub fn unknown_path(path: &str, candidates: impl IntoIterator<Item = String>) -> Self {
        Self::UnknownPath {
            path: path.to_owned(),
            nearest: nearest(path, candidates),
        }
    }

    /// An [`Error::Refused`].
    pub fn refused(
        path: &str,
        reason: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self::Refused {
            path: path.to_owned(),
            reason: reason.into().into(),
        }
    }

    /// The error without its place in a config string.
    pub fn innermost(&self) -> &Self {
        match self {
            Self::Config { cause, .. } => cause.innermost(),
            other => other,
        }
    }

    /// Turns a node's error about a tail into one about the whole path.
    pub(crate) fn under(mut self, prefix: &str) -> Self {
        let extend = |tail: &mut String| *tail = format!("{prefix}.{tail}");
        match &mut self {
            Self::UnknownPath { path, nearest } => {
                extend(path);
                nearest.iter_mut().for_each(extend);
            }
            Self::BadValue { path, .. }
            | Self::WrongVerb { path, .. }
            | Self::Refused { path, .. } => {
                extend(path);
            }
            _ => {}
        }
        self
    }
}

/// The candidate that is most like `wrong`. One that only adds leading components (`stats.held` for
/// `held`) counts as very near.
pub(crate) fn nearest(wrong: &str, candidates: impl IntoIterator<Item = String>) -> Option<String> {
    let wrong = clip(wrong).to_lowercase();
    let depth = wrong.split('.').count();
    candidates.into_iter().min_by_key(|candidate| {
        let candidate = clip(candidate).to_lowercase();
        let whole = strsim::osa_distance(&wrong, &candidate);
        let ending = candidate
            .rmatch_indices('.')
            .nth(depth - 1)
            .map_or(whole, |(dot, _)| {
                1 + strsim::osa_distance(&wrong, &candidate[dot + 1..])
            });
        whole.min(ending)
    })
}

fn clip(text: &str) -> &str {
    text.char_indices()
        .nth(MAX_QUOTED_CHARS)
        .map_or(text, |(end, _)| &text[..end])
}

/// The start of a user's text in quotes, safe to put in a log line or on a terminal.
pub fn quote(text: &str) -> String {
    let shown = clip(text);
    format!(
        "{shown:?}{}",
        if shown.len() < text.len() { "..." } else { "" }
    )
}

fn suggest(nearest: Option<&str>) -> String {
    nearest
        .map(|path| format!("; did you mean {}?", quote(path)))
        .unwrap_or_default()
}

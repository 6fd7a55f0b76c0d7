//! The grammar of config strings.

use crate::error::quote;
use crate::{Error, Result};

/// The longest config string that is read.
pub const MAX_CONFIG_BYTES: usize = 1 << 20;

const SEPARATORS: [char; 4] = [';', ',', '\n', '\r'];
const QUOTES: [char; 2] = ['"', '\''];

/// One `PATH=VALUE` of a config string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The path, without surrounding space.
    pub path: String,
    /// The value, without surrounding space or quotes.
    pub value: String,
    origin: &'static str,
    line: usize,
}

impl Setting {
    /// Says where in its config string this setting failed.
    pub fn blame(&self, cause: Error) -> Error {
        Error::Config {
            origin: self.origin,
            line: self.line,
            cause: Box::new(cause),
        }
    }
}

/// Splits a config string into its settings, without looking at what the paths mean.
///
/// Settings are `PATH=VALUE`, separated by `;`, `,` or line ends. A `#` at the start of a setting or
/// after a space begins a comment. A value that holds any of those, or `=`, goes in quotes.
pub fn parse_config(text: &str) -> Result<Vec<Setting>> {
    parse_from("config", text)
}

/// Makes a config string of some of the settings from [`parse_config`], each on its original line, so
/// that errors still name the right one.
pub fn join_config<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> String {
    let (mut text, mut line) = (String::new(), 1);
    for setting in settings {
        let Setting { path, value, .. } = setting;
        text += &"\n".repeat(setting.line.saturating_sub(line));
        line = line.max(setting.line);
        // A value with both kinds of quote cannot have been quoted itself, so it needs none.
        let mark = QUOTES.into_iter().find(|&mark| !value.contains(mark));
        let mark = mark.map(String::from).unwrap_or_default();
        text += &format!("{path}={mark}{value}{mark};");
    }
    text
}

pub(crate) fn parse_from(origin: &'static str, text: &str) -> Result<Vec<Setting>> {
    if text.len() > MAX_CONFIG_BYTES {
        let length = text.len();
        return Err(Error::Syntax(format!(
            "{origin} is {length} bytes long; the most is {MAX_CONFIG_BYTES}"
        )));
    }
    let mut settings = Vec::new();
    for (index, mut rest) in without_wrapping(text).lines().enumerate() {
        let line = index + 1;
        loop {
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() || SEPARATORS.contains(&c));
            if rest.is_empty() {
                break;
            }
            if rest.starts_with('#') {
                rest = rest.split_once('\r').map_or("", |(_, next_line)| next_line);
                continue;
            }
            let (path, value, after) = split_setting(rest).map_err(|reason| Error::Config {
                origin,
                line,
                cause: Box::new(Error::Syntax(reason)),
            })?;
            settings.push(Setting {
                path: path.to_owned(),
                value: value.to_owned(),
                origin,
                line,
            });
            rest = after;
        }
    }
    Ok(settings)
}

/// Drops a byte-order mark, and the quotes that `cmd.exe` and env files leave around a whole variable.
fn without_wrapping(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}');
    let unquoted = |mark: char| text.trim().strip_prefix(mark)?.strip_suffix(mark);
    QUOTES.into_iter().find_map(unquoted).unwrap_or(text)
}

/// The path and value at the start of `text`, and what follows them.
fn split_setting(text: &str) -> Result<(&str, &str, &str), String> {
    let (path, rest) = text.split_at(
        text.find(|c| c == '=' || SEPARATORS.contains(&c))
            .unwrap_or(text.len()),
    );
    let path = path.trim_end();
    let Some(rest) = rest.strip_prefix('=').filter(|_| !path.is_empty()) else {
        return Err(format!(
            "expected PATH=VALUE, found {}",
            quote(if path.is_empty() { text } else { path })
        ));
    };
    if let Some(mark) = rest
        .trim_start()
        .chars()
        .next()
        .filter(|c| QUOTES.contains(c))
    {
        let (value, after) = rest.trim_start()[1..]
            .split_once(mark)
            .ok_or_else(|| format!("the value of {} has no closing quote", quote(path)))?;
        if !after[..bare_length(after)].trim().is_empty() {
            return Err(format!(
                "expected \";\" after the quoted value of {}",
                quote(path)
            ));
        }
        return Ok((path, value, after));
    }
    let (value, after) = rest.split_at(bare_length(rest));
    if value.contains('=') {
        return Err(format!(
            "the value of {} holds \"=\": put \";\" between settings, or quote the value",
            quote(path)
        ));
    }
    if after
        .strip_prefix(',')
        .is_some_and(|next| next.starts_with(|c: char| c.is_ascii_digit()))
    {
        return Err(format!(
            "a comma splits the value of {}: write numbers as 65536 or 1.5G, and put a list in quotes",
            quote(path)
        ));
    }
    Ok((path, value.trim(), after))
}

/// The length of the text before a separator or a comment.
fn bare_length(text: &str) -> usize {
    let mut after_space = false;
    let end = text.find(|c: char| {
        let comment = c == '#' && after_space;
        after_space = c.is_whitespace();
        comment || SEPARATORS.contains(&c)
    });
    end.unwrap_or(text.len())
}

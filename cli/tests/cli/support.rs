use std::path::PathBuf;
use std::process::Command;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{ROOT}/cli/tests/samples/{name}")).unwrap()
}

pub fn bundled(name: &str) -> String {
    format!("{ROOT}/benches/traces/{name}.trace.gz")
}

/// A scratch folder in which the command runs.
pub struct Desk(tempfile::TempDir);

pub struct Finished {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Desk {
    /// With `trace` in the file `t`.
    pub fn with(trace: &str) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        std::fs::write(desk.path("t"), trace).unwrap();
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs `usmpool` with the words of `line`.
    pub fn run(&self, line: &str) -> Finished {
        self.run_under("", line)
    }

    pub fn run_under(&self, config: &str, line: &str) -> Finished {
        let mut command = Command::new(env!("CARGO_BIN_EXE_usmpool"));
        self.finish(command.args(line.split_whitespace()), config)
    }

    pub fn finish(&self, command: &mut Command, config: &str) -> Finished {
        let output = command
            .current_dir(&self.0)
            .env("USMPOOL_CONF", config)
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Finished {
            code: output.status.code(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn fails(self, words: &str) -> Self {
        assert!(
            matches!(self.code, Some(1 | 2)),
            "{:?}: {}",
            self.code,
            self.err
        );
        assert_has(&self.err, words);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).expect(&self.err)
    }
}

#[track_caller]
pub fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

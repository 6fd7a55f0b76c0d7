//! The table in which a part declares its knobs.

use crate::node::unknown_among;
use crate::{Access, Entry, Error, Knobs, Node, Result, Type, Typed, Value};

type Refusal = Box<dyn std::error::Error + Send + Sync>;
/// `None` when the value does not convert to the closure's Rust type.
type Done = Option<Result<Value, Refusal>>;
type Getter<T> = Box<dyn Fn(&T) -> Value + Send + Sync>;
type Call<T> = Box<dyn Fn(&T, Value) -> Done + Send + Sync>;
type Init<T> = Box<dyn Fn(&mut T, Value) -> Done + Send + Sync>;

/// What a setter or an action may return: `()`, a [`Value`], or a `Result` of either.
pub trait Outcome {
    /// The result for the caller, or the reason for refusing.
    fn into_result(self) -> Result<Value, Refusal>;
}

impl Outcome for () {
    fn into_result(self) -> Result<Value, Refusal> {
        Ok(Value::None)
    }
}

impl Outcome for Value {
    fn into_result(self) -> Result<Value, Refusal> {
        Ok(self)
    }
}

impl<O: Outcome, E: Into<Refusal>> Outcome for Result<O, E> {
    fn into_result(self) -> Result<Value, Refusal> {
        self.map_err(Into::into)?.into_result()
    }
}

enum Verbs<T: ?Sized> {
    Read(Getter<T>),
    Write(Getter<T>, Call<T>),
    Create(Getter<T>, Init<T>),
    Run(Call<T>),
}

/// The paths of a `T`, each with its type, meaning and closures. Keep one in a `static LazyLock`.
pub struct Table<T: ?Sized> {
    rows: Vec<(Entry, Verbs<T>)>,
}

impl<T: ?Sized> Default for Table<T> {
    fn default() -> Self {
        Self { rows: Vec::new() }
    }
}

impl<T: ?Sized> std::fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list()
            .entries(self.rows.iter().map(|(entry, _)| &entry.path))
            .finish()
    }
}

impl<T: ?Sized + Sync> Table<T> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a read-only path.
    #[must_use]
    pub fn stat<K: Typed>(
        self,
        path: &str,
        ty: K,
        meaning: &'static str,
        get: impl Fn(&T) -> K::Rust + Send + Sync + 'static,
    ) -> Self {
        self.row(path, ty.ty(), meaning, Verbs::Read(getter(ty, get)))
    }

    /// Adds a path that can be set at any time, and as a default.
    #[must_use]
    pub fn knob<K: Typed, O: Outcome>(
        self,
        path: &str,
        ty: K,
        meaning: &'static str,
        get: impl Fn(&T) -> K::Rust + Send + Sync + 'static,
        set: impl Fn(&T, K::Rust) -> O + Send + Sync + 'static,
    ) -> Self {
        self.row(
            path,
            ty.ty(),
            meaning,
            Verbs::Write(getter(ty.clone(), get), call(ty, set)),
        )
    }

    /// Adds a creation-time parameter: [`Table::init`] sets it, and a live object only reads it.
    #[must_use]
    pub fn param<K: Typed, O: Outcome>(
        self,
        path: &str,
        ty: K,
        meaning: &'static str,
        get: impl Fn(&T) -> K::Rust + Send + Sync + 'static,
        set: impl Fn(&mut T, K::Rust) -> O + Send + Sync + 'static,
    ) -> Self {
        let (listed, get) = (ty.ty(), getter(ty.clone(), get));
        let init: Init<T> =
            Box::new(move |it, value| Some(set(it, ty.extract(value)?).into_result()));
        self.row(path, listed, meaning, Verbs::Create(get, init))
    }

    /// Adds an action without an argument.
    #[must_use]
    pub fn action<O: Outcome>(
        self,
        path: &str,
        meaning: &'static str,
        run: impl Fn(&T) -> O + Send + Sync + 'static,
    ) -> Self {
        let run: Call<T> = Box::new(move |it, _| Some(run(it).into_result()));
        self.row(path, Type::Nothing, meaning, Verbs::Run(run))
    }

    /// Adds an action with an argument, which may be left out if its type is `Optional`.
    #[must_use]
    pub fn action_with<K: Typed, O: Outcome>(
        self,
        path: &str,
        ty: K,
        meaning: &'static str,
        run: impl Fn(&T, K::Rust) -> O + Send + Sync + 'static,
    ) -> Self {
        self.row(path, ty.ty(), meaning, Verbs::Run(call(ty, run)))
    }

    /// Binds the table to an object.
    pub fn on<'a>(&'a self, object: &'a T) -> Knobs<'a> {
        Knobs::of(Bound {
            table: self,
            object,
        })
    }

    /// Describes every path.
    pub fn list(&self) -> Vec<Entry> {
        self.rows.iter().map(|(entry, _)| entry.clone()).collect()
    }

    /// Whether the path exists.
    pub fn has(&self, path: &str) -> bool {
        self.rows.iter().any(|(entry, _)| entry.path == path)
    }

    /// Sets a path of an object that is not shared yet, creation-time parameters included.
    pub fn init(&self, object: &mut T, path: &str, value: &str) -> Result<()> {
        match self.find(path)? {
            (entry, Verbs::Create(_, init)) => {
                finish(entry, value, init(object, entry.parse(value)?)).map(drop)
            }
            _ => Bound {
                table: self,
                object,
            }
            .set(path, value),
        }
    }

    fn row(mut self, path: &str, ty: Type, meaning: &'static str, verbs: Verbs<T>) -> Self {
        let access = match verbs {
            Verbs::Read(..) => Access::Read,
            Verbs::Write(..) => Access::Write,
            Verbs::Create(..) => Access::Create,
            Verbs::Run(..) => Access::Run,
        };
        self.rows.push((
            Entry {
                path: path.to_owned(),
                ty,
                access,
                meaning,
            },
            verbs,
        ));
        self
    }

    fn find(&self, path: &str) -> Result<&(Entry, Verbs<T>)> {
        let row = self.rows.iter().find(|(entry, _)| entry.path == path);
        row.ok_or_else(|| unknown_among(path, self.list()))
    }
}

fn getter<T: ?Sized, K: Typed>(
    ty: K,
    get: impl Fn(&T) -> K::Rust + Send + Sync + 'static,
) -> Getter<T> {
    Box::new(move |it| ty.wrap(get(it)))
}

fn call<T: ?Sized, K: Typed, O: Outcome>(
    ty: K,
    call: impl Fn(&T, K::Rust) -> O + Send + Sync + 'static,
) -> Call<T> {
    Box::new(move |it, value| Some(call(it, ty.extract(value)?).into_result()))
}

fn finish(entry: &Entry, text: &str, done: Done) -> Result<Value> {
    done.ok_or_else(|| entry.bad_value(text))?
        .map_err(|reason| Error::refused(&entry.path, reason))
}

struct Bound<'a, T: ?Sized> {
    table: &'a Table<T>,
    object: &'a T,
}

impl<T: ?Sized + Sync> Node for Bound<'_, T> {
    fn get(&self, path: &str) -> Result<Value> {
        match self.table.find(path)? {
            (_, Verbs::Read(get) | Verbs::Write(get, _) | Verbs::Create(get, _)) => {
                Ok(get(self.object))
            }
            (entry, Verbs::Run(_)) => Err(entry.wrong_verb()),
        }
    }

    fn set(&self, path: &str, value: &str) -> Result<()> {
        match self.table.find(path)? {
            (entry, Verbs::Write(_, set)) => {
                finish(entry, value, set(self.object, entry.parse(value)?)).map(drop)
            }
            (entry, _) => Err(entry.wrong_verb()),
        }
    }

    fn run(&self, path: &str, argument: Option<&str>) -> Result<Value> {
        let (entry, verbs) = self.table.find(path)?;
        let Verbs::Run(run) = verbs else {
            return Err(entry.wrong_verb());
        };
        let text = argument.unwrap_or_default();
        let value = match entry.ty {
            Type::Optional(_) if text.is_empty() => Value::None,
            _ => entry.parse(text)?,
        };
        finish(entry, text, run(self.object, value))
    }

    fn list(&self) -> Vec<Entry> {
        self.table.list()
    }

    fn has(&self, path: &str) -> bool {
        self.table.has(path)
    }
}

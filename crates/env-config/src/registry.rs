//! The registry through which a backend has variables and settings of its own.

use std::any::{Any, type_name};
use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::LazyLock;

use crate::parser::Parser;
use crate::values::Values;
use crate::variable::Variable;
use crate::{serve, shared};

/// A backend's own settings. Once the type is registered, its variables are parsed, checked and listed like any
/// other, and the backend asks `Settings` for it by type.
///
/// ```
/// use celer_env_config::{
///     BackendSettings, Effect, Parser, Registration, Section, Settings, Values, Variable, inventory, variables,
/// };
///
/// variables! {
///     Section { title: "NPU backend", subtitle: None, order: 100 } => {
///         NPU_GRAPHS: Tuning, Load {
///             parser: Parser::Switch { unset: Some(true) },
///             default: "on",
///             purpose: "Replays each step as one graph.",
///             effect: Effect::Sets("graphs"),
///         }
///     }
/// }
///
/// #[derive(Clone, Debug, PartialEq, Eq)]
/// struct NpuSettings {
///     graphs: bool,
/// }
///
/// impl BackendSettings for NpuSettings {
///     const NAME: &str = "npu";
///     const VARIABLES: &[Variable] = VARIABLES;
///
///     fn resolve(values: &Values) -> Self {
///         Self { graphs: values.is_on(&NPU_GRAPHS) }
///     }
/// }
///
/// inventory::submit!(Registration::of::<NpuSettings>());
///
/// let settings = Settings::from_pairs([("NPU_GRAPHS", "off")]);
/// assert!(!settings.backend::<NpuSettings>().graphs);
/// ```
pub trait BackendSettings: Any + Clone + Debug + Eq + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// The backend's name. It orders the backends, because the linker's order is arbitrary.
    const NAME: &str;
    /// The variables that it declares. It may also read those that others declare.
    const VARIABLES: &[Variable];
    /// The family of names that it answers for, if it has one.
    const PREFIX: Option<Prefix> = None;
    /// Whether the benchmark log records those of its variables that are set, other than paths.
    const BENCHMARK_VARIABLES: bool = true;

    fn resolve(values: &Values) -> Self;

    /// `name=value` for each setting that the benchmark log records under a name that is not its variable's.
    fn benchmark_entries(&self) -> Vec<String> {
        Vec::new()
    }
}

/// A family of variable names. Setting one that is not declared earns a warning.
#[derive(Clone, Copy, Debug)]
pub struct Prefix {
    /// What the names start with.
    pub text: &'static str,
    /// What a warning about the value of one of them starts with.
    pub warning_tag: &'static str,
}

/// What `inventory::submit!` takes to register a type of [`BackendSettings`].
#[derive(Debug)]
pub struct Registration {
    name: &'static str,
    variables: &'static [Variable],
    prefix: Option<Prefix>,
    benchmark_variables: bool,
    resolve: fn(&Values) -> Box<dyn AnySettings>,
}

inventory::collect!(Registration);

impl Registration {
    pub const fn of<T: BackendSettings>() -> Self {
        Self {
            name: T::NAME,
            variables: T::VARIABLES,
            prefix: T::PREFIX,
            benchmark_variables: T::BENCHMARK_VARIABLES,
            resolve: |values| Box::new(T::resolve(values)),
        }
    }
}

fn registrations() -> Vec<&'static Registration> {
    let mut all = Vec::from_iter(inventory::iter::<Registration>);
    all.sort_by_key(|registration| registration.name);
    all
}

/// Every variable that is declared, shared or a backend's, in the manual's order.
pub static VARIABLES: LazyLock<Vec<Variable>> = LazyLock::new(|| {
    let mut variables = [shared::VARIABLES, serve::VARIABLES].concat();
    for registration in registrations() {
        variables.extend(registration.variables);
    }
    variables.sort_by_key(|variable| variable.section.order);
    variables
});

/// The families of names that celer answers for. Setting an undeclared one earns a warning.
pub static PREFIXES: LazyLock<Vec<&'static str>> = LazyLock::new(|| {
    let mut prefixes = shared::PREFIXES.to_vec();
    prefixes.extend(backend_prefixes().map(|prefix| prefix.text));
    prefixes
});

fn backend_prefixes() -> impl Iterator<Item = Prefix> {
    registrations().into_iter().filter_map(|registration| registration.prefix)
}

/// What a warning about this variable's value starts with.
pub(crate) fn warning_tag(variable: &Variable) -> &'static str {
    let family = backend_prefixes().find(|prefix| variable.name.starts_with(prefix.text));
    family.map_or("", |prefix| prefix.warning_tag)
}

/// The variables that the benchmark log records when they are set, sorted by name.
pub(crate) fn benchmark_variables() -> Vec<&'static Variable> {
    let mut variables: Vec<&Variable> = Vec::new();
    for registration in registrations() {
        if registration.benchmark_variables {
            variables.extend(registration.variables);
        }
    }
    variables.retain(|variable| !matches!(variable.parser, Parser::Path));
    variables.sort_by_key(|variable| variable.name);
    variables
}

/// One value of every registered type of settings.
#[derive(Debug)]
pub(crate) struct Backends(Vec<Box<dyn AnySettings>>);

impl Backends {
    pub(crate) fn resolve(values: &Values) -> Self {
        Self(registrations().iter().map(|registration| (registration.resolve)(values)).collect())
    }

    pub(crate) fn get<T: BackendSettings>(&self) -> &T {
        let found = self.0.iter().find_map(|settings| (settings.as_ref() as &dyn Any).downcast_ref());
        found.unwrap_or_else(|| not_registered::<T>())
    }

    pub(crate) fn get_mut<T: BackendSettings>(&mut self) -> &mut T {
        let found = self.0.iter_mut().find_map(|settings| (settings.as_mut() as &mut dyn Any).downcast_mut());
        found.unwrap_or_else(|| not_registered::<T>())
    }

    pub(crate) fn benchmark_entries(&self) -> Vec<String> {
        self.0.iter().flat_map(|settings| settings.entries()).collect()
    }
}

fn not_registered<T>() -> ! {
    panic!("`inventory::submit!(Registration::of::<{}>())` is missing", type_name::<T>())
}

impl Clone for Backends {
    fn clone(&self) -> Self {
        Self(self.0.iter().map(|settings| settings.boxed_clone()).collect())
    }
}

impl PartialEq for Backends {
    fn eq(&self, other: &Self) -> bool {
        // Both hold the same types in the same order.
        self.0.iter().zip(&other.0).all(|(ours, theirs)| ours.equals(theirs.as_ref()))
    }
}

impl Eq for Backends {}

/// [`BackendSettings`] with the type erased.
trait AnySettings: Any + Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    fn boxed_clone(&self) -> Box<dyn AnySettings>;
    fn equals(&self, other: &dyn Any) -> bool;
    fn entries(&self) -> Vec<String>;
}

impl<T: BackendSettings> AnySettings for T {
    fn boxed_clone(&self) -> Box<dyn AnySettings> {
        Box::new(self.clone())
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn entries(&self) -> Vec<String> {
        self.benchmark_entries()
    }
}

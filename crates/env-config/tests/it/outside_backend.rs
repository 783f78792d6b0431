//! A backend that this crate has never heard of, with variables of its own.

use celer_env_config::{
    BackendSettings, Effect, Environment, Parser, Prefix, Registration, Section, Settings, Values, Variable,
    inventory, variables,
};

variables! {
    Section { title: "NPU backend", subtitle: None, order: 100 } => {
        NPU_GRAPHS: Tuning, Load {
            parser: Parser::Switch { unset: Some(true) },
            default: "on",
            purpose: "Replays each step as one graph.",
            effect: Effect::Sets("graphs"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct NpuSettings {
    graphs: bool,
}

impl BackendSettings for NpuSettings {
    const NAME: &str = "npu";
    const VARIABLES: &[Variable] = VARIABLES;
    const PREFIX: Option<Prefix> = Some(Prefix { text: "NPU_", warning_tag: "[NPU] " });

    fn resolve(values: &Values) -> Self {
        Self { graphs: values.is_on(&NPU_GRAPHS) }
    }
}

inventory::submit!(Registration::of::<NpuSettings>());

#[test]
fn its_settings_are_found_by_type_and_can_be_changed() {
    let original = Settings::default();
    let mut changed = original.clone();
    changed.backend_mut::<NpuSettings>().graphs = false;
    assert!(original.backend::<NpuSettings>().graphs);
    assert_ne!(changed, original);
    assert_eq!(changed, Settings::from_pairs([("NPU_GRAPHS", "off")]));
}

#[test]
fn its_variables_are_listed_and_recorded() {
    let environment = Environment::from_pairs([("NPU_GRAPHS", "0")]);
    let listing = environment.describe().to_string();
    assert!(listing.contains("\n\nNPU backend\n  NPU_GRAPHS = off\n"), "{listing}");
    assert_eq!(environment.benchmark_entries(), ["NPU_GRAPHS=off"]);
}

#[test]
fn its_bad_values_and_misspelt_names_earn_warnings() {
    let environment = Environment::from_pairs([("NPU_GRAPHS", "maybe"), ("NPU_GRAPH", "1")]);
    let [bad_value, misspelt] = environment.warnings() else { panic!("{environment:?}") };
    assert!(bad_value.starts_with(r#"[NPU] NPU_GRAPHS="maybe" is ignored"#), "{bad_value}");
    assert!(misspelt.contains("did you mean NPU_GRAPHS?"), "{misspelt}");
}

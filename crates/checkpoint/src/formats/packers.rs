//! Reads small matrices that the real packers wrote. `make_packer_fixture.py` ran them.

use std::fs;
use std::path::Path;

use celer_core::{Config, Module};
use serde_json::{Value, json};

use super::{Scheme, load, load_dense};
use crate::files::Tensors;

const ORACLE: &str = "../../testdata/oracle";

struct Fixture {
    tensors: Tensors,
    /// The `quantization_config` of each module.
    sections: serde_json::Map<String, Value>,
}

impl Fixture {
    fn open() -> Self {
        let folder = Path::new(ORACLE);
        Self {
            tensors: Tensors::read(folder, &[folder.join("packers.safetensors")], &Module::default())
                .unwrap(),
            sections: serde_json::from_slice(&fs::read(folder.join("packers.json")).unwrap()).unwrap(),
        }
    }

    /// Whether a module, under its own section with some changes, gives exactly the values that were packed.
    fn reads_rightly(&self, module: &str, changes: Value) -> anyhow::Result<bool> {
        let mut section = self.sections[module].as_object().unwrap().clone();
        section.extend(changes.as_object().unwrap().clone());
        let config = Config::new([("quantization_config".to_owned(), section.into())].into_iter().collect());
        let name = format!("{module}.expected");
        let shape = self.tensors.peek(&name).unwrap().shape.clone();
        let expected = load_dense(&self.tensors, &name, &shape, shape[1])?;
        let weight =
            load(&self.tensors, &Scheme::new(&config)?, &format!("{module}.weight"), &shape, shape[1])?;
        Ok(weight.in_order().to_f32()? == expected.to_f32()?)
    }
}

#[test]
fn every_packer_is_read_exactly() {
    let fixture = Fixture::open();
    for module in fixture.sections.keys() {
        assert!(fixture.reads_rightly(module, json!({})).expect(module), "{module}");
    }
    let unread: Vec<_> = fixture.tensors.unused().map(|(name, _)| name).collect();
    assert!(unread.iter().all(|name| name.ends_with("weight_shape")), "{unread:?}");
}

#[test]
fn the_writers_name_decides_how_asymmetric_zero_points_are_read() {
    let fixture = Fixture::open();
    let reads = |module, meta| fixture.reads_rightly(module, json!({"meta": meta}));
    for module in ["gptqmodel_6_2bit", "gptqmodel_6_3bit", "gptqmodel_6_4bit", "gptqmodel_6_8bit"] {
        assert!(reads(module, json!({"quantizer": "gptqmodel:0.9.1"})).unwrap());
        assert!(reads(module, json!({"quantizer": ["optimum:1.24.0", "GPTQModel:5.0.0-dev0"]})).unwrap());
        assert!(reads(module, json!({"quantizer": "auto_round:0.2", "packer": "gptqmodel:0.9.8"})).unwrap());
        assert!(!reads(module, json!(null)).unwrap(), "{module} would read as AutoGPTQ's too");
    }
    assert!(reads("autogptq_4bit", json!({"quantizer": ["optimum:1.24.0", "auto_gptq:0.7.1"]})).unwrap());
    assert!(reads("gptqmodel_7_3bit", json!({"quantizer": ["gptqmodel:10.0.0"]})).unwrap());
    for program in ["gptqmodel:6.1.0-dev", "gptqmodel"] {
        assert!(reads("gptqmodel_6_4bit", json!({"quantizer": [program]})).unwrap());
        let error = reads("gptqmodel_6_3bit", json!({"quantizer": [program]})).unwrap_err();
        assert!(error.to_string().contains("`meta.quantizer` does not tell"), "{error}");
    }
}

#[test]
fn symmetric_zero_points_are_read_whatever_the_config_says_of_their_writer() {
    let fixture = Fixture::open();
    for module in ["gptqmodel_6_3bit_sym", "gptqmodel_7_3bit_sym", "gptqmodel_6_4bit_sym"] {
        for changes in [
            json!({"meta": null}),
            json!({"meta": {"quantizer": ["gptqmodel:6.1.0-dev"]}}),
            json!({"checkpoint_format": "gptq_v2"}),
        ] {
            assert!(fixture.reads_rightly(module, changes).unwrap(), "{module}");
        }
    }
}

#[test]
fn a_modules_own_entry_tells_where_its_short_last_group_starts() {
    let fixture = Fixture::open();
    let reads = |changes| fixture.reads_rightly("auto_round_short_group", changes).unwrap();
    assert!(!reads(json!({"group_size": 32})));
    assert!(reads(json!({"group_size": 32, "extra_config": {"short_(?!x)": {"group_size": 128}}})));
    let dynamic = json!({"+:short": {"group_size": 64}, "+:.*group$": {"group_size": 128}, "-:.*": {}});
    assert!(reads(json!({"quant_method": "gptq", "group_size": 32, "dynamic": dynamic})));
}

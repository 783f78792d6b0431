//! Writing quantized copies, and quantizing at load.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use celer_checkpoint::{Checkpoint, Mode, Quantization, check_output_folder};

use crate::sample::{ORACLE, Sample, WEIGHTS, assert_close, cases_in, errors};

fn write(sample: &Sample, to: Quantization) -> anyhow::Result<()> {
    let mut last = (0, 1);
    Checkpoint::open(&sample.folder)?.write_quantized(&sample.path("out"), to, |done, total| {
        last = (done, total);
        Ok(())
    })?;
    assert_eq!(last.0, last.1);
    Ok(())
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_written_copy_of_each_family_runs_as_quantizing_at_load_does() {
    let to = Quantization::new(Mode::Affine, Some(8), Some(32)).unwrap();
    for case in cases_in(ORACLE) {
        let mut sample = Sample::copy(&case);
        if sample.json("config.json").get("quantization").is_some() {
            continue;
        }
        println!("{}", case.display());
        write(&sample, to).unwrap();
        let written = sample.logits_of(&sample.path("out")).unwrap();
        let error = errors(&written, &sample.expected())[24];
        assert!(error > 1e-4 && error < 0.08, "a median error of {error}");
        // MLX's spelling rounds Qwen's offset gains once more. It can't keep FP8 blocks, a second scale or reordered groups.
        let lossy = ["qwen3_5", "qwen3_next", "qwen4", "fp8", "compressed_fp4", "modelopt", "desc_act"];
        if !lossy.iter().any(|name| case.to_string_lossy().contains(name)) {
            sample.options.quantize = Some(to);
            assert_close(&written, &sample.logits());
        }
    }
}

#[test]
fn every_mode_writes_the_tensors_that_mlx_lm_writes() {
    for (mode, bits, case) in
        [("affine", 3, "q3"), ("mxfp4", 4, "mxfp4"), ("mxfp8", 8, "mxfp8"), ("nvfp4", 4, "nvfp4")]
    {
        let sample = Sample::of("llama");
        let theirs = Sample::of(&format!("mlx_llama_{case}"));
        write(&sample, Quantization::new(mode.parse().unwrap(), Some(bits), None).unwrap()).unwrap();
        let layout = |sample: &Sample, file| {
            Vec::from_iter(sample.tensors(file).into_iter().map(|(name, t)| (name, t.dtype, t.shape)))
        };
        assert_eq!(layout(&sample, "out/model.safetensors"), layout(&theirs, WEIGHTS));
        let config = sample.json("out/config.json");
        assert_eq!(config["quantization"], theirs.json("config.json")["quantization"]);
        assert_eq!(config["rope_theta"], 500.0);
        for file in
            ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
        {
            assert_eq!(sample.read(&format!("out/{file}")), sample.read(file));
        }
    }
}

#[test]
fn a_quantized_model_only_ever_loses_bits() {
    let sample = Sample::of("mlx_llama_q6");
    let error = write(&sample, Quantization::affine(8).unwrap()).unwrap_err();
    assert!(error.to_string().contains("nothing to quantize"), "{error}");
    write(&sample, Quantization::affine(4).unwrap()).unwrap();
    assert_eq!(sample.tensors("out/model.safetensors")["model.embed_tokens.weight"].shape, [320, 16]);
}

#[test]
fn nothing_is_overwritten() {
    let sample = Sample::of("llama");
    let to = Quantization::affine(4).unwrap();
    fs::create_dir(sample.path("out")).unwrap();
    sample.write("out/notes.txt", "mine");
    assert!(write(&sample, to).unwrap_err().to_string().contains("already exists"));
    sample.remove("out/notes.txt");
    let checkpoint = Checkpoint::open(&sample.folder).unwrap();
    let late = checkpoint.write_quantized(&sample.path("out"), to, |_, _| {
        Ok(fs::write(sample.path("out/config.json"), "mine")?)
    });
    assert!(late.is_err());
    assert_eq!(sample.read("out/config.json"), b"mine");
    sample.remove("out/config.json");
    write(&sample, to).unwrap();
}

#[test]
fn a_failure_halfway_leaves_nothing() {
    let sample = Sample::of("llama");
    sample.edit_tensors(|all| all.get_mut("model.layers.2.mlp.up_proj.weight").unwrap().bytes.fill(0xff));
    let before = fs::read_dir(&sample.folder).unwrap().count();
    let error = write(&sample, Quantization::affine(4).unwrap()).unwrap_err();
    assert!(format!("{error:#}").contains("layers.2.mlp.up_proj"), "{error:#}");
    assert_eq!(fs::read_dir(&sample.folder).unwrap().count(), before);
}

#[test]
fn a_run_that_is_stopped_takes_back_the_folders_that_it_made() {
    let sample = Sample::of("llama");
    let to = Quantization::affine(4).unwrap();
    fs::create_dir(sample.path("empty")).unwrap();
    for out in ["empty", "empty/new/deeper/out", "empty/new/.."] {
        let checkpoint = Checkpoint::open(&sample.folder).unwrap();
        assert!(checkpoint.write_quantized(&sample.path(out), to, |_, _| anyhow::bail!("stopped")).is_err());
        assert_eq!(names_in(&sample.path("empty")), [""; 0], "{out}");
    }
}

#[test]
fn an_empty_folder_is_filled_in_place() {
    let sample = Sample::of("llama");
    let to = Quantization::affine(4).unwrap();
    write(&sample, to).unwrap();
    fs::create_dir_all(sample.path("mount/disk/lost+found")).unwrap();
    std::os::unix::fs::symlink("mount/disk", sample.path("link")).unwrap();
    let checkpoint = Checkpoint::open(&sample.folder).unwrap();
    let disk = sample.path("mount/disk");
    let inode = disk.metadata().unwrap().ino();
    let parent_is_untouched = |_, _| {
        assert_eq!(names_in(&sample.path("mount")), ["disk"]);
        Ok(())
    };
    checkpoint.write_quantized(&sample.path("link"), to, parent_is_untouched).unwrap();
    assert!(disk.metadata().unwrap().ino() == inode && sample.path("link").is_symlink());
    fs::remove_dir(disk.join("lost+found")).unwrap();
    assert_eq!(names_in(&disk), names_in(&sample.path("out")));
    assert_eq!(sample.read("link/model.safetensors"), sample.read("out/model.safetensors"));
}

#[test]
fn a_run_clears_what_a_killed_one_left_and_nothing_else() {
    let sample = Sample::of("llama");
    let to = Quantization::affine(4).unwrap();
    let plant = |folder: &str, names: &[&str]| {
        fs::create_dir_all(sample.path(folder)).unwrap();
        for name in names {
            sample.write(&format!("{folder}/{name}"), "half");
        }
    };
    let left_by_a_kill = [".celer-unfinished", WEIGHTS];
    plant("out.partial-celer-killed", &left_by_a_kill);
    plant("other.partial-celer-killed", &left_by_a_kill);
    plant("out.partial-celer-backup", &[WEIGHTS]);
    plant("out.partial-celer-in-use", &[".celer-unfinished", WEIGHTS, "notes.txt"]);
    let partials = || names_in(&sample.folder).iter().filter(|name| name.contains(".partial-")).count();
    let checkpoint = Checkpoint::open(&sample.folder).unwrap();
    let out = sample.path("out");
    let stopped = checkpoint.write_quantized(&out, to, |_, _| {
        assert!(!sample.path("out.partial-celer-killed").exists());
        checkpoint.write_quantized(&out, to, |_, _| anyhow::bail!("stopped with {}", partials()))
    });
    assert!(format!("{:#}", stopped.unwrap_err()).ends_with("stopped with 5"));
    assert_eq!((partials(), out.exists()), (3, false));

    plant("out/.partial-celer-killed", &left_by_a_kill);
    let second_run_is_refused = |_, _| {
        assert!(check_output_folder(&out).is_err());
        Ok(())
    };
    checkpoint.write_quantized(&out, to, second_run_is_refused).unwrap();
    assert!(names_in(&out).iter().all(|name| !name.starts_with('.')));
}

#[test]
fn settings_that_mlx_lacks_are_refused() {
    let error = |mode, bits, group| Quantization::new(mode, bits, group).unwrap_err().to_string();
    assert!(error(Mode::Affine, Some(7), None).contains("7 bits"));
    assert!(error(Mode::Mxfp4, None, Some(64)).contains("group size of 64"));
}

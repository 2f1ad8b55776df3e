//! No mishap costs a run its work, and no damaged or altered run is resumed.

use super::files::{TINY, files};
use super::{lines, train};
use crate::support::{DEVICES, closed_pipe, exits_with, fails_saying, with_byte_order_marks};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use tempfile::TempDir;
use warpsmith_demos::TensorFile;

const FILES: [&str; 4] = ["tokenizer.json", "config.json", "model.safetensors", "checkpoint.safetensors"];
const KEY: &str = "warpsmith_train";

fn succeeds(folder: &TempDir, flags: &str) {
    exits_with(0, &mut train(folder, DEVICES[0], &format!("{flags} --sample 0")));
}

fn header(run: &Path) -> Value {
    serde_json::from_str(&TensorFile::read(&run.join(FILES[3])).unwrap().metadata[KEY]).unwrap()
}

/// Leaves only the fields that the first files of version 1 had, and makes these `changes`.
fn make_old(run: &Path, changes: &[(&str, Value)]) {
    let (mut file, mut header) = (TensorFile::read(&run.join(FILES[3])).unwrap(), header(run));
    let old = ["version", "step", "steps", "settings", "text_fingerprint"];
    header.as_object_mut().unwrap().retain(|key, _| old.contains(&key.as_str()));
    changes.iter().for_each(|(key, value)| header[key] = value.clone());
    file.metadata.insert(KEY.into(), header.to_string());
    file.write(&run.join(FILES[3])).unwrap();
}

fn copy(names: &[&str], from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    names.iter().for_each(|name| _ = fs::copy(from.join(name), to.join(name)).unwrap());
}

#[test]
fn a_closed_output_costs_no_save() {
    let folder = TempDir::new().unwrap();
    // Without --json, nothing goes to stdout before the sample.
    for (name, flags, step) in [("json", "--json --steps 9", 1), ("plain", "--steps 2", 2)] {
        let mut train = train(&folder, DEVICES[0], &format!("{TINY} {flags} --sample 1 --out {name}"));
        exits_with(1, train.stdout(closed_pipe()).stderr(closed_pipe()));
        assert_eq!(header(&folder.path().join(name))["step"], step);
    }
}

#[test]
fn a_config_or_a_tokenizer_that_does_not_fit_the_checkpoint_is_refused() {
    let folder = TempDir::new().unwrap();
    succeeds(&folder, "--layers 2 --width 64 --steps 0 --out run");
    let run = folder.path().join("run");
    let refuses = |name: &str, place: &str, value: Value, words: &str| {
        let original = fs::read(run.join(name)).unwrap();
        let mut json: Value = serde_json::from_slice(&original).unwrap();
        *json.pointer_mut(place).unwrap() = value;
        fs::write(run.join(name), json.to_string()).unwrap();
        let before = files(&folder, "run");
        fails_saying(words, &mut train(&folder, "cpu", "--resume run --steps 1"));
        assert!(files(&folder, "run") == before);
        fs::write(run.join(name), original).unwrap();
    };
    refuses(FILES[1], "/n_layer", json!(1), "saved with n_layer 2, but config.json has 1");
    refuses(FILES[1], "/n_head", json!(2), "saved with n_head 1");
    refuses(FILES[1], "/layer_norm_epsilon", json!(0.5), "layer_norm_epsilon");
    refuses(FILES[0], "/model/vocab/~0", json!(256), "another vocabulary");
    refuses(FILES[0], "/pre_tokenizer/add_prefix_space", json!(true), "another text or tokenizer.json");
    make_old(&run, &[]);
    refuses(FILES[1], "/n_layer", json!(1), "n_layer of config.json leaves no place");
    refuses(FILES[1], "/n_positions", json!(17), "does not fit config.json");
}

#[test]
fn a_damaged_checkpoint_is_refused() {
    let folder = TempDir::new().unwrap();
    succeeds(&folder, &format!("{TINY} --steps 0 --out run"));
    let path = folder.path().join("run").join(FILES[3]);
    let whole = fs::read(&path).unwrap();
    let end_of = |text: &str| {
        whole.windows(text.len()).position(|bytes| bytes == text.as_bytes()).unwrap() + text.len() - 1
    };
    let flipped = |place: usize| {
        let mut bytes = whole.clone();
        bytes[place] ^= 1;
        bytes
    };
    let zeroed = [&whole[..whole.len() - 4096], &[0; 4096]].concat();
    for (bytes, words) in [
        (flipped(whole.len() / 2), "corrupt"),
        (zeroed, "corrupt"),
        (flipped(end_of(r#"seed\":9"#)), "corrupt"),
        (flipped(end_of(r#"step\":0"#)), "corrupt"),
        (flipped(end_of("checksum")), "unknown field"),
    ] {
        fs::write(&path, bytes).unwrap();
        fails_saying(words, &mut train(&folder, "cpu", "--resume run --steps 1"));
    }
}

#[test]
fn a_checkpoint_with_no_checksum_resumes_whole() {
    let folder = TempDir::new().unwrap();
    succeeds(&folder, &format!("{TINY} --steps 2 --out whole"));
    succeeds(&folder, &format!("{TINY} --steps 1 --out old"));
    make_old(&folder.path().join("old"), &[]);
    succeeds(&folder, "--resume old --steps 2");
    assert!(files(&folder, "old") == files(&folder, "whole"));
}

#[test]
fn a_byte_order_mark_is_no_part_of_a_text_unless_a_saved_run_has_learnt_it() {
    let (folder, text) = (TempDir::new().unwrap(), "héro ".repeat(3));
    let path = folder.path().join("text.txt");
    fs::write(&path, &text).unwrap();
    succeeds(&folder, &format!("text.txt {TINY} --steps 0 --out run"));
    let [utf8, little, big] = with_byte_order_marks(&text);
    for marked in [little, big, utf8.clone()] {
        fs::write(&path, marked).unwrap();
        succeeds(&folder, "text.txt --resume run");
    }
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let fingerprint = format!("{:016x}", utf8.iter().fold(0xcbf2_9ce4_8422_2325, mix));
    make_old(&folder.path().join("run"), &[("text_fingerprint", fingerprint.into())]);
    let (_, sample) = lines(&mut train(&folder, DEVICES[0], "text.txt --resume run --sample 0"));
    assert_eq!(sample["tokens"], json!(utf8[..10]));
}

/// With files that cannot be read, it is the lock that is reported.
#[test]
#[cfg(unix)]
fn a_folder_is_locked_before_it_is_read() {
    let folder = TempDir::new().unwrap();
    FILES.iter().for_each(|name| fs::write(folder.path().join(name), "?").unwrap());
    let lock = fs::File::open(&folder).unwrap();
    lock.lock().unwrap();
    for flags in ["--resume .", "--resume . --out ./."] {
        fails_saying("another run is saving there", &mut train(&folder, "cpu", flags));
    }
}

#[test]
fn a_first_save_that_was_killed_between_its_renames_is_finished() {
    let folder = TempDir::new().unwrap();
    succeeds(&folder, &format!("{TINY} --steps 1 --out whole"));
    let whole = folder.path().join("whole");
    for moved in 0..=FILES.len() {
        let name = format!("run{moved}");
        let run = folder.path().join(&name);
        copy(&FILES[..moved], &whole, &run);
        copy(&FILES[moved..], &whole, &run.join("saving-aB3dE9"));
        match moved {
            0 => _ = exits_with(1, &mut train(&folder, "cpu", &format!("--out {name}"))),
            1 => succeeds(&folder, &format!("--resume {name} --out other")),
            _ => succeeds(&folder, &format!("--resume {name}")),
        }
        assert!(files(&folder, &name) == files(&folder, "whole"), "after {moved} renames");
    }
}

#[test]
fn drafts_are_removed_and_other_folders_stay() {
    let folder = TempDir::new().unwrap();
    succeeds(&folder, &format!("{TINY} --steps 0 --out early"));
    let [early, run] = ["early", "run"].map(|name| folder.path().join(name));
    copy(&FILES[..2], &early, &run.join("saving-aaaaaa"));
    fs::write(run.join("saving-aaaaaa/.tmpXYZ123"), "half").unwrap();
    succeeds(&folder, &format!("{TINY} --steps 1 --out run"));
    assert_eq!(files(&folder, "run").len(), FILES.len());

    copy(&FILES, &run, &run.join("saving-bbbbbb"));
    copy(&FILES, &early, &run.join("saving-backup"));
    copy(&FILES[2..3], &early, &run.join("saving-best"));
    copy(&[], &early, &run.join("saving-photos/june"));
    succeeds(&folder, "--resume run");
    let stay = ["bbbbbb", "backup", "best", "photos"].map(|name| run.join(format!("saving-{name}")).exists());
    assert_eq!(stay, [false, true, true, true]);
}

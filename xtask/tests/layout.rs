//! The rules of the layout that cargo cannot hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Two ops take dropout's settings, the fused loss is made of products, and a grouped product accumulates with `add`.
const SHARED: [(&str, &str); 6] = [
    ("attention", "Dropout"),
    ("norm", "Dropout"),
    ("cross_entropy", "Matmul"),
    ("cross_entropy", "LinearGradients"),
    ("cross_entropy", "LinearGradientsMut"),
    ("matmul", "elementwise"),
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The code of every file at or under `path`, without comments.
fn code(path: PathBuf) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(entry.unwrap().path())).collect();
    }
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .flat_map(|line| [line.split("//").next().unwrap(), "\n"])
        .collect()
}

/// The code of each op in `folder`.
fn ops(folder: &str) -> BTreeMap<String, String> {
    let paths = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let ops = paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), code(path)));
    ops.filter(|(name, _)| name != "lib").collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// The names that follow `prefix`: one, or those of a list in braces.
fn named_after<'a>(code: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let names = |rest: &'a str| match rest.strip_prefix('{') {
        Some(list) => {
            list.split('}').next().unwrap().split(',').filter_map(|path| words(path).next()).collect()
        }
        None => Vec::from_iter(words(rest).next()),
    };
    code.split(prefix).skip(1).flat_map(names).collect()
}

#[test]
fn both_halves_of_an_op_have_one_name() {
    assert_eq!(Vec::from_iter(ops("host").into_keys()), Vec::from_iter(ops("kernels-gpu/src").into_keys()));
}

#[test]
fn no_op_imports_another() {
    let mut allowed = BTreeSet::from(SHARED.map(|(op, name)| (op.to_owned(), name.to_owned())));
    for ops in ["host", "kernels-gpu/src"].map(ops) {
        for (op, code) in &ops {
            let imported = &named_after(code, "crate::") | &named_after(code, "warpsmith_kernels::");
            for (other, its_code) in ops.iter().filter(|(other, _)| *other != op) {
                let exported =
                    ["\npub struct ", "\npub enum ", "\npub fn "].map(|start| named_after(its_code, start));
                let is_its =
                    |name: &&&str| *name == other || exported.iter().any(|names| names.contains(*name));
                let is_own = |name: &&&str| {
                    ["struct", "enum"].iter().any(|kind| code.contains(&format!("\npub {kind} {name} ")))
                };
                for name in imported.iter().filter(is_its).filter(|name| !is_own(name)) {
                    assert!(
                        allowed.remove(&(op.clone(), name.to_string())),
                        "{op} imports `{name}` of {other}"
                    );
                }
            }
        }
    }
    assert!(allowed.is_empty(), "no longer needed: {allowed:?}");
}

#[test]
fn only_simt_knows_the_target() {
    for folder in ["host", "kernels-gpu/src", "kit/blocks/src", "kit/runtime/src", "kit/testing/src"] {
        let code = code(root().join(folder));
        assert!(!code.contains("asm!") && !code.contains("target_arch"), "{folder}");
    }
}

//! The code in a page of the docs.

/// Each fenced block: what follows its opening fence, and its lines.
pub fn code_blocks(page: &str) -> Vec<(&str, String)> {
    let (mut blocks, mut lines) = (Vec::new(), page.lines());
    while let Some(opening) = lines.find(|line| line.starts_with("```")) {
        let label = opening.trim_start_matches('`');
        let fence = &opening[..opening.len() - label.len()];
        let code = lines.by_ref().take_while(|line| *line != fence).flat_map(|line| [line, "\n"]).collect();
        blocks.push((label, code));
    }
    blocks
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_longer_fence_holds_a_shorter_one() {
        let blocks = super::code_blocks("text\n```sh\nls\n```\nmore\n````rust x=y\n```\n\n````\n");
        assert_eq!(blocks, [("sh", "ls\n".into()), ("rust x=y", "```\n\n".into())]);
    }
}

//! Keeps the library's WGSL names out of the way of a rule's, with which they share a module.

/// `wgsl` in pieces: each word, and each other character.
fn tokens(mut wgsl: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let word = wgsl.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(wgsl.len());
        let (token, rest) = wgsl.split_at(word.max(wgsl.chars().next()?.len_utf8()));
        wgsl = rest;
        Some(token)
    })
}

/// The names that `wgsl` declares outside functions and line comments.
pub(super) fn declared(wgsl: &str) -> Vec<&str> {
    let code = wgsl.lines().filter_map(|line| line.split("//").next());
    let mut code = code.flat_map(tokens).filter(|token| !token.trim().is_empty()).peekable();
    let (mut names, mut depth) = (Vec::new(), 0);
    while let Some(token) = code.next() {
        match token {
            "{" => depth += 1,
            "}" => depth -= 1,
            "fn" | "const" | "struct" | "alias" | "override" | "var" if depth == 0 => {
                if code.next_if_eq(&"<").is_some() {
                    code.find(|token| *token == ">");
                }
                names.extend(code.next());
            }
            _ => {}
        }
    }
    names
}

/// `internal`, with a prefix on each name that it and `rule` both declare. The entry point keeps its own.
pub(super) fn apart_from(rule: &str, internal: &str) -> String {
    let (mut clashes, ours) = (declared(rule), declared(internal));
    clashes.retain(|name| *name != "main" && ours.contains(name));
    tokens(internal)
        .flat_map(|token| [if clashes.contains(&token) { "fusestep_" } else { "" }, token])
        .collect()
}

//! Every relative link in the Markdown leads to a file, and its anchor to a heading.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use pulldown_cmark::{BrokenLink, Event, LinkType, Options, Parser, Tag, TagEnd};

use super::Finding;
use crate::source::{Language, Source};
use crate::workspace::Workspace;

pub(crate) fn links(workspace: &Workspace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for page in workspace.written_in(Language::Markdown) {
        let mut problems = Vec::new();
        let mut undefined = Vec::new();
        let on_undefined = |link: BrokenLink| {
            // Brackets alone, as in a shape, are text.
            if link.link_type != LinkType::Shortcut {
                undefined.push((link.span.start, format!("the link [{}] is not defined", link.reference)));
            }
            None
        };
        let parser =
            Parser::new_with_broken_link_callback(&page.text, Options::ENABLE_TABLES, Some(on_undefined));
        for (event, span) in parser.into_offset_iter() {
            if let Event::Start(
                Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. },
            ) = event
                && link_type != LinkType::Email
                && let Err(problem) = follow(workspace, page, &dest_url)
            {
                problems.push((span.start, format!("the link to {dest_url} is broken: {problem}")));
            }
        }
        for (offset, message) in problems.into_iter().chain(undefined) {
            findings.push(Finding::at(page, page.text[..offset].matches('\n').count() + 1, message));
        }
    }
    findings
}

/// Links to other sites are not followed: the checks work with no network.
fn follow(workspace: &Workspace, page: &Source, link: &str) -> Result<(), &'static str> {
    if link.contains("://") || link.starts_with("mailto:") {
        return Ok(());
    }
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let path = match file {
        "" => PathBuf::from(&page.path),
        _ => resolve(&Path::new(&page.path).with_file_name(file.replace("%20", " ")))?,
    };
    if !workspace.root.join(&path).exists() {
        return Err("there is no such file");
    }
    let target = workspace.written_in(Language::Markdown).find(|target| Path::new(&target.path) == path);
    if !anchor.is_empty() && target.is_some_and(|target| !anchors(&target.text).contains(anchor)) {
        return Err("there is no such heading");
    }
    Ok(())
}

/// The path from the root, with no `..` left in it.
fn resolve(path: &Path) -> Result<PathBuf, &'static str> {
    let mut resolved = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir if !resolved.pop() => return Err("it leaves the repository"),
            _ => {}
        }
    }
    Ok(resolved)
}

/// The anchors that GitHub gives a page's headings.
fn anchors(markdown: &str) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    let mut title = String::new();
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => title.clear(),
            Event::Text(text) | Event::Code(text) => title.push_str(&text),
            Event::End(TagEnd::Heading(_)) => {
                let mut slug = title.to_lowercase().replace(' ', "-");
                slug.retain(|c| c.is_alphanumeric() || "-_".contains(c));
                let mut candidates = [slug.clone()].into_iter().chain((1..).map(|n| format!("{slug}-{n}")));
                anchors.extend(candidates.find(|candidate| !anchors.contains(candidate)));
            }
            _ => {}
        }
    }
    anchors
}

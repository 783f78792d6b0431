//! Rewrites a grammar in GBNF, the notation of llama.cpp and vLLM, in Lark.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

pub(super) fn is_gbnf(source: &str) -> bool {
    let defines =
        |line: &str| line.split_once("::=").is_some_and(|(name, _)| name.trim().chars().all(is_name_char));
    source.lines().any(defines)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_".contains(c)
}

pub(super) fn to_lark(source: &str) -> Result<String> {
    let mut writer = Writer { rest: source, rules: Vec::new(), lark: String::new() };
    while let Some(c) = writer.skip_space() {
        match c {
            '"' => writer.literal()?,
            '[' => writer.class()?,
            '{' => writer.counts()?,
            c if is_name_char(c) => writer.name(),
            '.' => writer.take(1, "/(?s:.)/"),
            '(' | ')' | '|' | '*' | '+' | '?' => {
                let sign = &writer.rest[..1];
                writer.take(1, sign);
            }
            _ => bail!("the grammar has an unexpected {c:?}"),
        }
    }
    writer.end_stretch(None);
    join(&writer.rules)
}

/// A rule's body is stretches of Lark, each of which may be followed by a rule's name.
struct Rule<'a> {
    name: &'a str,
    body: Vec<(String, Option<&'a str>)>,
}

/// Rules that never lead back to a rule in progress become terminals, which are far quicker to follow.
fn join(rules: &[Rule]) -> Result<String> {
    let places: HashMap<_, _> = rules.iter().enumerate().map(|(place, rule)| (rule.name, place)).collect();
    let place = |name: &str| {
        places.get(name).copied().with_context(|| format!("the grammar does not define the rule {name}"))
    };
    let mut unresolved = vec![0; rules.len()];
    let mut users = vec![Vec::new(); rules.len()];
    for (user, rule) in rules.iter().enumerate() {
        for used in rule.body.iter().filter_map(|(_, name)| *name) {
            users[place(used)?].push(user);
            unresolved[user] += 1;
        }
    }
    let mut terminals: Vec<_> = (0..rules.len()).filter(|&rule| unresolved[rule] == 0).collect();
    while let Some(terminal) = terminals.pop() {
        for &user in &users[terminal] {
            unresolved[user] -= 1;
            if unresolved[user] == 0 {
                terminals.push(user);
            }
        }
    }

    // Lark reads a name in capitals as a terminal's.
    let own_name = |place: usize| format!("{}_{place}", if unresolved[place] == 0 { "TEXT" } else { "rule" });
    let mut lark = format!("start: {}", own_name(place("root")?));
    for (own_place, rule) in rules.iter().enumerate() {
        lark += &format!("\n{}:", own_name(own_place));
        for (stretch, name) in &rule.body {
            lark.extend([stretch, " ", &name.map(place).transpose()?.map(own_name).unwrap_or_default()]);
        }
    }
    Ok(lark)
}

struct Writer<'a> {
    rest: &'a str,
    rules: Vec<Rule<'a>>,
    /// The stretch that is being written.
    lark: String,
}

impl<'a> Writer<'a> {
    /// Passes white space and comments, and gives the next character.
    fn skip_space(&mut self) -> Option<char> {
        loop {
            self.rest = self.rest.trim_start();
            match self.rest.strip_prefix('#') {
                Some(comment) => self.rest = comment.split_once('\n').map_or("", |(_, rest)| rest),
                None => return self.rest.chars().next(),
            }
        }
    }

    fn take(&mut self, bytes: usize, lark: &str) {
        self.rest = &self.rest[bytes..];
        self.lark.extend([" ", lark]);
    }

    fn end_stretch(&mut self, name: Option<&'a str>) {
        let stretch = std::mem::take(&mut self.lark);
        if let Some(rule) = self.rules.last_mut() {
            rule.body.push((stretch, name));
        }
    }

    /// Starts a rule, or refers to one.
    fn name(&mut self) {
        let (name, rest) =
            self.rest.split_at(self.rest.find(|c| !is_name_char(c)).unwrap_or(self.rest.len()));
        let body = rest.trim_start().strip_prefix("::=");
        if let Some(body) = body {
            self.end_stretch(None);
            self.rules.push(Rule { name, body: Vec::new() });
            self.rest = body;
        } else {
            self.end_stretch(Some(name));
            self.rest = rest;
        }
    }

    fn literal(&mut self) -> Result<()> {
        self.take(1, r#"("""#);
        while !self.rest.starts_with('"') {
            let c = self.character()?;
            self.lark += &format!(" /{c}/");
        }
        self.take(1, ")");
        Ok(())
    }

    fn class(&mut self) -> Result<()> {
        let is_negated = self.rest.starts_with("[^");
        self.take(1 + usize::from(is_negated), if is_negated { "/[^" } else { "/[" });
        while !self.rest.starts_with(']') {
            let first = self.character()?;
            self.lark += &first;
            if let Some(rest) = self.rest.strip_prefix('-').filter(|rest| !rest.starts_with(']')) {
                self.rest = rest;
                let last = self.character()?;
                self.lark += &format!("-{last}");
            }
        }
        self.rest = &self.rest[1..];
        self.lark += "]/";
        Ok(())
    }

    fn counts(&mut self) -> Result<()> {
        let end = self.rest.find('}').context("the grammar has a count that is not closed")?;
        let counts = self.rest[..=end].replace(char::is_whitespace, "");
        self.take(end + 1, &counts);
        Ok(())
    }

    /// The next character of a literal or a class, as a regular expression.
    fn character(&mut self) -> Result<String> {
        let mut chars = self.rest.chars();
        let mut next = || chars.next().context("the grammar ends inside a string or a class");
        let (code, digits) = match next()? {
            '\\' => match next()? {
                'x' => (0, 2),
                'u' => (0, 4),
                'U' => (0, 8),
                'n' => (0x0A, 0),
                'r' => (0x0D, 0),
                't' => (0x09, 0),
                c => (u32::from(c), 0),
            },
            c => (u32::from(c), 0),
        };
        let code = (0..digits).try_fold(code, |code, _| {
            anyhow::Ok(code << 4 | next()?.to_digit(16).context("the grammar has a bad escape")?)
        })?;
        self.rest = chars.as_str();
        Ok(format!("\\x{{{code:x}}}"))
    }
}

//! Rewrites a grammar in GBNF, the notation of llama.cpp and vLLM, in Lark.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

pub(super) fn is_gbnf(source: &str) -> bool {
    let defines =
        |line: &str| line.split_once("::=").is_some_and(|(name, _)| name.trim().chars().all(is_name_char));
    source.lines().any(defines)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_".contains(c)
}

/// Every character becomes a terminal of its own, since GBNF has no lexer that could take too much.
pub(super) fn to_lark(source: &str) -> Result<String> {
    let mut writer =
        Writer { rest: source, lark: String::new(), names: HashMap::from([("root", "start".into())]) };
    let mut defined = Vec::new();
    while let Some(c) = writer.skip_space() {
        match c {
            '"' => writer.literal()?,
            '[' => writer.class()?,
            '{' => writer.counts()?,
            c if is_name_char(c) => defined.extend(writer.name()),
            '.' => writer.take(1, "/(?s:.)/"),
            '(' | ')' | '|' | '*' | '+' | '?' => {
                let sign = &writer.rest[..1];
                writer.take(1, sign);
            }
            _ => bail!("the grammar has an unexpected {c:?}"),
        }
    }
    let missing = writer.names.keys().filter(|name| !defined.contains(name)).min();
    ensure!(missing.is_none(), "the grammar does not define the rule {}", missing.unwrap_or(&""));
    Ok(writer.lark)
}

struct Writer<'a> {
    rest: &'a str,
    lark: String,
    /// Lark reads capitals as terminals, so each rule gets a name of ours.
    names: HashMap<&'a str, String>,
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

    /// Gives the name if it starts a rule.
    fn name(&mut self) -> Option<&'a str> {
        let (name, rest) =
            self.rest.split_at(self.rest.find(|c| !is_name_char(c)).unwrap_or(self.rest.len()));
        let count = self.names.len();
        let own = self.names.entry(name).or_insert_with(|| format!("rule_{count}"));
        let body = rest.trim_start().strip_prefix("::=");
        self.lark += &if body.is_some() { format!("\n{own}:") } else { format!(" {own}") };
        self.rest = body.unwrap_or(rest);
        body.map(|_| name)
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

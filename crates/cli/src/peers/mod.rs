//! Reads the flags and the commands of llama.cpp, vLLM and Ollama, before clap sees the arguments.
//!
//! clap can't do this itself, since it would take `-hf` for `-h -f`, and `-np` for `-n p`.

mod table;

use std::ffi::OsString;

use anyhow::Result;
use clap::{Arg, Command};

use self::table::{Effect, Meaning, PeerFlag};
use crate::output::bad_usage;

/// Arguments in celer's own spelling.
#[derive(Default)]
pub(crate) struct Translation {
    pub(crate) words: Vec<OsString>,
    /// What the user should know about flags that had no effect.
    pub(crate) notes: Vec<String>,
}

/// `arguments` starts with the program's name. A flag's value, and all that follows `--`, is left as it is.
pub(crate) fn translate(mut program: Command, arguments: Vec<OsString>) -> Result<Translation> {
    program.build();
    let name = arguments.get(1).and_then(|word| word.to_str()).unwrap_or_default();
    let Some(command) = program.find_subcommand(name) else {
        return match table::command_tip(name) {
            Some(tip) => Err(bad_usage(format!("`{name}` is not a command; {tip}"))),
            None => Ok(Translation { words: arguments, notes: Vec::new() }),
        };
    };
    let mut translator = Translator {
        program: &program,
        command,
        given: &arguments,
        rest: arguments[2..].iter(),
        done: Translation { words: arguments[..2].into(), notes: Vec::new() },
    };
    let mut by_position = Vec::new();
    while let Some(word) = translator.rest.next() {
        match word.to_str() {
            Some("--") => by_position.extend(translator.rest.by_ref().cloned()),
            Some(flag) if is_flag(flag, command) => translator.read_flag(flag)?,
            None if word.as_encoded_bytes().starts_with(b"-") => translator.done.words.push(word.clone()),
            _ => by_position.push(word.clone()),
        }
    }
    let mut done = translator.done;
    if by_position.iter().any(|word| word.as_encoded_bytes().starts_with(b"-")) {
        done.words.push("--".into());
    }
    done.words.extend(by_position);
    Ok(done)
}

/// A prompt may start with a dash, as `- milk`, `-5 + 3` and `-v means what?` do.
fn is_flag(word: &str, command: &Command) -> bool {
    let name = word.split('=').next().unwrap_or_default();
    let is_text =
        name.contains(char::is_whitespace) || !name.trim_start_matches('-').starts_with(char::is_alphabetic);
    word.starts_with('-') && word != "-" && !(is_text && command.get_name() == "run")
}

struct Translator<'a> {
    program: &'a Command,
    command: &'a Command,
    given: &'a [OsString],
    /// The words that have not been read.
    rest: std::slice::Iter<'a, OsString>,
    done: Translation,
}

impl Translator<'_> {
    fn read_flag(&mut self, word: &str) -> Result<()> {
        let (typed, attached) =
            word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        // vLLM takes either.
        let name = typed.replace('_', "-");
        if find(self.command, &name).is_some() {
            return self.push_flag(&name, &name, attached);
        }
        if let Some(peer) = table::find(&name, self.command.get_name()) {
            return self.read_peer_flag(peer, typed, attached);
        }
        if name.starts_with("--") || name.len() == 2 {
            self.refuse_if_elsewhere(typed, &name)?;
        } else if name.starts_with("-h") {
            return Err(bad_usage(format!("there is no flag {typed}; {}", self.help_tip())));
        }
        // It is a short flag with its value, such as `-n8`, or else clap will refuse it.
        self.done.words.push(word.into());
        Ok(())
    }

    fn read_peer_flag(&mut self, peer: &PeerFlag, typed: &str, attached: Option<&str>) -> Result<()> {
        let effect = match peer.meaning {
            Meaning::Same(own) => return self.push_flag(typed, own, attached),
            Meaning::SameForEach(own) => {
                self.push_flag(typed, own, attached)?;
                let is_pair = |word: &str| word.contains('=') && !word.starts_with('-');
                while self.rest.as_slice().first().and_then(|word| word.to_str()).is_some_and(is_pair) {
                    self.push_flag(typed, own, None)?;
                }
                return Ok(());
            }
            Meaning::Tip(tip) => return Err(bad_usage(format!("celer has no {typed}; {tip}"))),
            Meaning::Needless if attached.is_some() => {
                return Err(bad_usage(format!("{typed} takes no value")));
            }
            Meaning::Needless => return Ok(()),
            Meaning::NeedlessSwitch(why) => {
                let is_setting =
                    |word: &OsString| ["on", "off", "auto", "0", "1"].iter().any(|known| word == known);
                if attached.is_none() && self.rest.as_slice().first().is_some_and(is_setting) {
                    self.rest.next();
                }
                Effect::None(why)
            }
            Meaning::ByValue(read) => {
                let value = attached.map(OsString::from).or_else(|| self.rest.next().cloned());
                read(&value.ok_or_else(|| bad_usage(format!("{typed} needs a value")))?.to_string_lossy())
            }
        };
        match effect {
            Effect::Default => {}
            Effect::None(why) => self.done.notes.push(format!("{typed} has no effect: {why}")),
            Effect::Tip(tip) => {
                return Err(bad_usage(format!("celer can't follow {typed} here; {tip}")));
            }
            // Two of a peer's flags may mean one of celer's, and celer's own has the last word.
            Effect::Flag(own, _) if self.is_given(own) => {}
            Effect::Flag(own, value) => self.push_flag(typed, own, Some(&value))?,
        }
        Ok(())
    }

    /// Passes on one of celer's flags with its values.
    fn push_flag(&mut self, typed: &str, own: &str, attached: Option<&str>) -> Result<()> {
        let Some(flag) = find(self.command, own) else {
            self.refuse_if_elsewhere(typed, own)?;
            return Err(bad_usage(format!("celer has no {typed}; {}", self.help_tip())));
        };
        let count =
            if attached.is_some() { 0 } else { flag.get_num_args().map_or(0, |range| range.min_values()) };
        let values = Vec::from_iter(self.rest.by_ref().take(count).cloned());
        let value = attached.or(values.first().and_then(|value| value.to_str())).unwrap_or_default();
        if table::asks_for_default(flag.get_long().unwrap_or_default(), value) {
            return Err(bad_usage(format!("`{typed} {value}` is what celer does by default; leave it out")));
        }
        self.done.words.push(attached.map_or(own.into(), |value| format!("{own}={value}").into()));
        self.done.words.extend(values);
        Ok(())
    }

    /// clap would suggest whichever of this command's flags has a similar spelling.
    fn refuse_if_elsewhere(&self, typed: &str, own: &str) -> Result<()> {
        let takers = self.program.get_subcommands().filter(|command| find(command, own).is_some());
        let takers = Vec::from_iter(takers.map(|command| format!("`{}`", command.get_name())));
        if takers.is_empty() {
            return Ok(());
        }
        let (command, takers) = (self.command.get_name(), takers.join(", "));
        Err(bad_usage(format!(
            "`{command}` doesn't take {typed}; {own} is for {takers}, and {}",
            self.help_tip()
        )))
    }

    fn is_given(&self, own: &str) -> bool {
        let is_it = |word: &OsString| word.to_str().is_some_and(|word| word.split('=').next() == Some(own));
        self.given.iter().chain(&self.done.words).any(is_it)
    }

    fn help_tip(&self) -> String {
        format!("`celer {} --help` lists this command's flags", self.command.get_name())
    }
}

/// The command's flag that is spelled `-x` or `--name`.
fn find<'a>(command: &'a Command, spelling: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| match spelling.strip_prefix("--") {
        Some(long) => {
            flag.get_long() == Some(long) || flag.get_all_aliases().is_some_and(|all| all.contains(&long))
        }
        None => flag.get_short().is_some_and(|short| spelling == format!("-{short}")),
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// The words are separated by spaces, and `~` stands for a space within one.
    fn translated(line: &str) -> Result<String> {
        let words = ["celer"].into_iter().chain(line.split(' ')).map(|word| word.replace('~', " ").into());
        let done = translate(crate::Command::command(), words.collect())?;
        Ok(Vec::from_iter(done.words[1..].iter().map(|word| word.to_string_lossy().replace(' ', "~")))
            .join(" "))
    }

    #[test]
    fn a_peers_flag_becomes_celers() {
        for (given, expected) in [
            ("serve -hf a/b:Q8_0 -ngl 99 -fa on --jinja -np 4", "serve --model a/b:Q8_0 --parallel 4"),
            ("serve m --max_model_len=64 --dtype float32 -tp 1", "serve --ctx-size=64 --precision=f32 m"),
            ("run -fa m -ctk q8_0 -ctv q8_0 -ngl 0", "run --kv-cache=int8 --backend=cpu m"),
            ("run m -ngl 0 --backend cpu --top_k 4 -n8", "run --backend cpu --top-k 4 -n8 m"),
            ("run m --format json --verbose", r#"run --json-schema={"type":"object"} m"#),
            ("serve --lora-modules a=x b=y m", "serve --adapter a=x --adapter b=y m"),
            ("bench m -p 16 -n 4 -t 1", "bench --pp 16 --tg 4 --threads 1 m"),
        ] {
            assert_eq!(translated(given).unwrap(), expected);
        }
    }

    #[test]
    fn values_and_prompts_are_never_rewritten() {
        for (given, expected) in [
            ("generate -p -hf --stop -np -sys -ngl", "generate -p -hf --stop -np --system -ngl"),
            ("generate --prompt=--top_k=-hf", "generate --prompt=--top_k=-hf"),
            ("run m -- -ngl 3 --", "run -- m -ngl 3 --"),
            ("run m -hf~means~what? -n 3 -5", "run -n 3 -- m -hf~means~what? -5"),
            ("logit-trace --compare a b", "logit-trace --compare a b"),
        ] {
            assert_eq!(translated(given).unwrap(), expected);
        }
    }

    #[test]
    fn what_celer_lacks_gets_a_tip() {
        for (given, tip) in [
            ("serve m --system Hi", "is for `run`, `generate`, `chat`"),
            ("run m -np 2", "--parallel is for `batch`, `serve`"),
            ("serve m --tensor-parallel-size 2", "one GPU"),
            ("serve m --gpu-memory-utilization 0.9", "--kv-memory"),
            ("serve -hx", "--help"),
            ("run m -n -1", "leave it out"),
            ("run m -ngl", "needs a value"),
            ("ps", "/api/ps"),
            ("-m m -p Hi", "celer run"),
        ] {
            let error = translated(given).unwrap_err().to_string();
            assert!(error.contains(tip), "{error}");
        }
    }

    #[test]
    fn every_flag_that_a_peers_stands_for_exists() {
        let mut program = crate::Command::command();
        program.build();
        for peer in table::all() {
            if let Meaning::Same(own) = peer.meaning {
                assert!(program.get_subcommands().any(|command| find(command, own).is_some()), "{own}");
            }
        }
    }
}

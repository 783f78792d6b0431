//! The rules that admit an object's members in any order, each once.
//!
//! They use llguidance's parametric rules: a rule's 64-bit parameter has a bit for each member that has been written.

use super::lark::{Lark, any_of};

/// With more members, the rest of the optional ones may repeat, and the rest of the required ones come last.
const TRACKED: usize = 64;

/// One way to go on inside an object.
pub(super) struct Member {
    /// The member as the first in its object, and after another.
    pub(super) first: String,
    pub(super) later: String,
    pub(super) count: Count,
    /// A form of the member that takes in all the rest of the reply.
    pub(super) escape: Option<Placed>,
}

/// How something is written as the first in its object, and after another.
pub(super) struct Placed {
    pub(super) first: String,
    pub(super) later: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Count {
    Required,
    Optional,
    /// Any number of times.
    Repeated,
    /// The same, but only once the required ones are there. A model might otherwise never get to those.
    RepeatedLast,
}

/// The members and then `end`. If none is required, there may be only `empty_end`.
pub(super) fn in_any_order(
    lark: &mut Lark,
    mut members: Vec<Member>,
    empty_end: Option<&str>,
    end: &str,
) -> String {
    if members.iter().all(|member| member.count >= Count::Repeated) {
        return repeated(lark, &members, empty_end, end);
    }
    members.sort_by_key(|member| member.count);
    let required = members.iter().filter(|member| member.count == Count::Required).count();
    let tracked_required = required.min(TRACKED);
    let overflow: Vec<_> = members.drain(tracked_required..required).map(|member| member.later).collect();
    let is_complete =
        if required == 0 { String::new() } else { format!(" %if is_ones([0:{tracked_required}])") };
    let name = lark.reserve("members");

    let mut first = Vec::new();
    if required == 0 {
        first.extend(empty_end.map(str::to_owned));
    }
    let mut later = vec![format!("{} {end}{is_complete}", overflow.join(" "))];
    for (bit, member) in members.iter().enumerate() {
        let is_tracked = bit < TRACKED && member.count <= Count::Optional;
        let first_bits = if is_tracked { 1u64 << bit } else { 0 };
        let bits = if is_tracked { format!("set_bit({bit})") } else { "_".to_owned() };
        let condition = match member.count {
            _ if is_tracked => format!(" %if bit_clear({bit})"),
            Count::RepeatedLast => is_complete.clone(),
            _ => String::new(),
        };
        if member.count != Count::RepeatedLast || required == 0 {
            first.push(format!("{} {name}::{first_bits:#x}", member.first));
            first.extend(member.escape.iter().map(|escape| escape.first.clone()));
        }
        later.push(format!("{} {name}::{bits}{condition}", member.later));
        later.extend(member.escape.iter().map(|escape| format!("{}{condition}", escape.later)));
    }
    lark.define(&format!("{name}::_"), &later.join(" | "));
    lark.rule(&any_of(first))
}

/// With nothing to keep track of, llguidance refuses a parameter.
fn repeated(lark: &mut Lark, members: &[Member], empty_end: Option<&str>, end: &str) -> String {
    let mut options = Vec::from_iter(empty_end.map(str::to_owned));
    if !members.is_empty() {
        let first = any_of(members.iter().map(|member| member.first.clone()));
        let later = any_of(members.iter().map(|member| member.later.clone()));
        options.push(format!("{first} {later}* {end}"));
        for escape in members.iter().flat_map(|member| &member.escape) {
            options.push(escape.first.clone());
            options.push(format!("{first} {later}* {}", escape.later));
        }
    }
    lark.rule(&any_of(options))
}

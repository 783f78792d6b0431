//! The string formats that can be enforced token by token. Any other is left to the check at the reply's end.

const DATE: &str = concat!(
    "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8]))",
    // The 29th of February, in a leap year.
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29",
);
const TIME: &str =
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
/// Two hyphens in a row mark an encoded name, which has rules of its own.
const LABEL: &str = "[A-Za-z0-9](-?[A-Za-z0-9]){0,30}";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";
const COUNT: &str = "[0-9]{1,20}";

/// A regular expression for the whole of a string in this format.
pub(super) fn expression(format: &str) -> Option<String> {
    let host = format!(r"{LABEL}(\.{LABEL}){{0,7}}");
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("({DATE})[tT]{TIME}"),
        "duration" => {
            let time = format!("T({COUNT}H({COUNT}M({COUNT}S)?)?|{COUNT}M({COUNT}S)?|{COUNT}S)");
            let date = format!("({COUNT}Y({COUNT}M({COUNT}D)?)?|{COUNT}M({COUNT}D)?|{COUNT}D)");
            format!("P({date}({time})?|{time}|{COUNT}W)")
        }
        "hostname" => host,
        "email" => format!(r"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~-]+(\.[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~-]+)*@{host}"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let groups = |most: usize| {
                if most == 0 {
                    String::new()
                } else {
                    format!("({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{}}})?", most - 1)
                }
            };
            let shortened = (0..8).map(|before| format!("{}::{}", groups(before), groups(7 - before)));
            let ipv4_mapped = format!(r"::([fF]{{4}}:)?{OCTET}(\.{OCTET}){{3}}");
            format!("{HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}|{ipv4_mapped}|{}", Vec::from_iter(shortened).join("|"))
        }
        "uri" => {
            let character = |more: &str| format!("([A-Za-z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
            let name = character("");
            let segment = character(":@");
            let query = character(":@/?");
            let authority =
                format!(r"({}*@)?({name}*|\[({})\])(:[0-9]{{0,5}})?", character(":"), expression("ipv6")?);
            let path = format!("//{authority}(/{segment}*)*|/?({segment}+(/{segment}*)*)?");
            format!(r"[A-Za-z][A-Za-z0-9+.-]{{0,31}}:({path})(\?{query}*)?(#{query}*)?")
        }
        "uuid" => uuid(HEX, HEX),
        // pydantic's names.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&format["uuid".len()..], "[89abAB]")
        }
        "base64" | "byte" => "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?".into(),
        _ => return None,
    })
}

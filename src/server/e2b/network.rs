//! E2B's network rules, as a lease's narrowing of its template's allowlist.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::failure::{Reply, unsupported};
use crate::model::allowlist;

const EVERYWHERE: [&str; 2] = ["0.0.0.0/0", "::/0"];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
}

/// The rules as a request has them.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Asked {
    #[serde(flatten)]
    network: Network,
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// Refuses any field that asks for something, since a rule that is ignored is worse than an error.
pub fn refuse_others(others: &BTreeMap<String, Value>) -> Reply<()> {
    let is_unset = |value: &Value| {
        value.is_null()
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|it| it.is_empty())
    };
    let asked = others.iter().find(|(_, value)| !is_unset(value));
    asked.map_or(Ok(()), |(name, _)| Err(unsupported(format_args!("the option {name:.64?}"))))
}

impl Asked {
    pub fn checked(self) -> Reply<Network> {
        refuse_others(&self.others)?;
        if self.expose_localhost_ports == Some(false) {
            return Err(unsupported("hiding the ports on a sandbox's loopback"));
        }
        self.network.narrowing().map(|_| self.network)
    }
}

impl Network {
    /// `None` leaves the template's network as it is.
    pub fn narrowing(&self) -> Reply<Option<Vec<String>>> {
        let [allowed, denied] =
            [&self.allow_out, &self.deny_out].map(|list| list.as_deref().unwrap_or_default());
        let is_everywhere = |entry: &String| EVERYWHERE.contains(&entry.as_str());
        let denies_all =
            self.allow_internet_access == Some(false) || denied.iter().any(is_everywhere);
        let allows_all = allowed.iter().any(is_everywhere);
        let is_allowed = |range: &str| allowed.iter().any(|entry| entry == range);
        let denies_a_family = denied.iter().any(|range| is_everywhere(range) && !is_allowed(range))
            || (self.allow_internet_access == Some(false) && !is_allowed(EVERYWHERE[0]));
        if (!denies_all && !denied.is_empty()) || (allows_all && denies_a_family) {
            return Err(unsupported("denying only some addresses"));
        } else if allows_all || (allowed.is_empty() && !denies_all) {
            return Ok(None);
        }
        let entry = |given: &String| match given
            .strip_suffix("/32")
            .filter(|it| !it.contains(':'))
            .or(given.strip_suffix("/128"))
            .unwrap_or(given)
        {
            range if range.contains('/') => {
                Err(unsupported(format_args!("a range of addresses, such as {range:.64?}")))
            }
            address if address.contains(':') => Ok(format!("[{address}]:*")),
            host => Ok(format!("{host}:*")),
        };
        let entries = allowed.iter().map(entry).collect::<Reply<Vec<_>>>()?;
        allowlist::parse_narrowing(&entries)?;
        Ok(Some(entries))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_narrows_or_is_refused_and_is_never_ignored() {
        let narrowing = |rules| {
            let network = serde_json::from_value::<Asked>(rules).unwrap().checked();
            network
                .map(|network| network.narrowing().unwrap().map(|list| list.join(" ")))
                .map_err(|failure| failure.0.status)
        };
        for (rules, expected) in [
            (json!({"rules": {}, "denyOut": []}), Ok(None)),
            (json!({"allow_internet_access": false}), Ok(Some(""))),
            (
                json!({"allowOut": ["*.a.test", "1.2.3.4/32", "::1/128"], "denyOut": ["0.0.0.0/0"]}),
                Ok(Some("*.a.test:* 1.2.3.4:* [::1]:*")),
            ),
            (json!({"denyOut": ["1.2.3.4"]}), Err(501)),
            (json!({"allowOut": ["::/0"], "denyOut": ["0.0.0.0/0"]}), Err(501)),
            (json!({"allowOut": ["::/0"], "allow_internet_access": false}), Err(501)),
            (json!({"allowOut": ["10.0.0.0/8"]}), Err(501)),
            (json!({"allowOut": ["fd00::/32"]}), Err(501)),
            (json!({"maskRequestHost": "a.test"}), Err(501)),
            (json!({"allowOut": ["not a host"]}), Err(400)),
        ] {
            assert_eq!(
                narrowing(rules.clone()),
                expected.map(|list| list.map(String::from)),
                "{rules}"
            );
        }
    }
}

//! POSIX ACLs, between the kernel's bytes and the text that tar uses.
//!
//! The bytes are a version and then, for each entry, a tag, permissions and an id.

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const NO_ID: u32 = u32::MAX;

const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

const PERMISSIONS: [(char, u16); 3] = [('r', 4), ('w', 2), ('x', 1)];

/// The only names whose ids a tar gives: those of an entry's own user and group.
pub struct Owners<'a> {
    pub user: (&'a [u8], u32),
    pub group: (&'a [u8], u32),
}

/// The fields are in the order by which the kernel wants entries sorted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    tag: u16,
    id: u32,
    permissions: u16,
}

fn rules(acl: &[u8]) -> Option<Vec<Rule>> {
    let (rules, []) = acl.strip_prefix(&VERSION)?.as_chunks::<8>() else { return None };
    let parse = |&[tag_low, tag_high, low, high, id @ ..]: &[u8; 8]| Rule {
        tag: u16::from_le_bytes([tag_low, tag_high]),
        permissions: u16::from_le_bytes([low, high]),
        id: u32::from_le_bytes(id),
    };
    Some(rules.iter().map(parse).collect())
}

/// The nine bits of the mode of a file that has this ACL.
pub fn permission_bits(acl: &[u8]) -> Option<u32> {
    let rules = rules(acl)?;
    let of = |tag| Some(u32::from(rules.iter().find(|rule| rule.tag == tag)?.permissions & 7));
    Some(of(OWNER)? << 6 | of(MASK).or(of(OWNING_GROUP))? << 3 | of(OTHER)?)
}

pub fn to_text(acl: &[u8]) -> Option<String> {
    let line = |Rule { tag, id, permissions }| {
        let whose = match tag {
            OWNER => "user:".into(),
            USER => format!("user:{id}"),
            OWNING_GROUP => "group:".into(),
            GROUP => format!("group:{id}"),
            MASK => "mask:".into(),
            OTHER => "other:".into(),
            _ => return None,
        };
        let letters =
            PERMISSIONS.map(|(letter, bit)| if permissions & bit == 0 { '-' } else { letter });
        Some(format!("{whose}:{}", String::from_iter(letters)))
    };
    Some(rules(acl)?.into_iter().map(line).collect::<Option<Vec<_>>>()?.join(","))
}

/// A rule for a name whose id the archive does not give is left out.
pub fn from_text(text: &[u8], owners: &Owners) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(text);
    let mut rules: Vec<_> = text.split([',', '\n']).filter_map(|line| rule(line, owners)).collect();
    rules.sort_unstable();
    let encode = |Rule { tag, id, permissions }| {
        [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    let acl: Vec<u8> = VERSION.into_iter().chain(rules.into_iter().flat_map(encode)).collect();
    permission_bits(&acl).map(|_| acl)
}

/// Reads `KIND:NAME:PERMISSIONS`, to which bsdtar adds `:ID`.
fn rule(line: &str, owners: &Owners) -> Option<Rule> {
    let mut fields = line.split('#').next()?.trim().split(':');
    let (kind, name, letters) = (fields.next()?, fields.next()?, fields.next()?);
    let mut id = |(known_name, known_id): (&[u8], u32)| {
        let number = fields.next().unwrap_or(name).parse().ok();
        number.or((name.as_bytes() == known_name).then_some(known_id))
    };
    let (tag, id) = match (kind, name) {
        ("user", "") => (OWNER, NO_ID),
        ("user", _) => (USER, id(owners.user)?),
        ("group", "") => (OWNING_GROUP, NO_ID),
        ("group", _) => (GROUP, id(owners.group)?),
        ("mask", _) => (MASK, NO_ID),
        ("other", _) => (OTHER, NO_ID),
        _ => return None,
    };
    let given = PERMISSIONS.iter().filter(|(letter, _)| letters.contains(*letter));
    Some(Rule { tag, id, permissions: given.map(|(_, bit)| bit).sum() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tars_text_is_read() {
        let owners = Owners { user: (b"agent", 1000), group: (b"staff", 50) };
        let gnu = "user::rw-\nuser:agent:r--\nuser:stranger:rwx\ngroup::r--\ngroup:7:-w-\nmask::rw-\nother::---\n";
        let bsd = "user::rw-,group::r--,other::---,user:x:r--:1000,group:lp:-w-:7,mask::rw-";
        for text in [gnu, bsd] {
            let acl = from_text(text.as_bytes(), &owners).unwrap();
            assert_eq!(
                to_text(&acl).unwrap(),
                "user::rw-,user:1000:r--,group::r--,group:7:-w-,mask::rw-,other::---"
            );
            assert_eq!(permission_bits(&acl), Some(0o660));
        }
        assert_eq!(from_text(b"nonsense", &owners), None);
    }
}

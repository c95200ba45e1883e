//! Linux's capabilities, and which of them a sandbox has.

/// In the kernel's order, so that a name's position is its number.
const NAMES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK \
    IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN \
    SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE \
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM \
    BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";

/// The number of a capability, named in either case and with or without `CAP_`.
pub fn capability_number(name: &str) -> Option<u32> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("CAP_").unwrap_or(&name);
    NAMES.split(' ').zip(0..).find(|(known, _)| *known == name).map(|(_, number)| number)
}

/// What root has in every sandbox.
const DEFAULT: [&str; 8] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE"];

/// What the guest needs to read other users' processes, and to take capabilities from commands.
const GUEST_ONLY: [&str; 2] = ["SYS_PTRACE", "SETPCAP"];

/// A set of capabilities, with a bit for each number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// The set of these names, which the settings have checked.
    pub fn named(names: &[impl AsRef<str>]) -> Self {
        let numbers = names.iter().filter_map(|name| capability_number(name.as_ref()));
        Self(numbers.fold(0, |set, number| set | 1 << number))
    }

    /// What a command has as root.
    pub fn of_root(sudo: bool, added: &[String]) -> Self {
        // Without it, sudo complains each time that it cannot write to the audit log.
        let for_sudo = if sudo { Self::named(&["AUDIT_WRITE"]).0 } else { 0 };
        Self(Self::named(&DEFAULT).0 | for_sudo | Self::named(added).0)
    }

    /// The bounding set of commands. The kernel will not run a program whose file asks for more, and
    /// ping's asks for NET_RAW though it works without. So that is in the set wherever nothing can
    /// gain privileges, and nothing ever holds it.
    pub fn bounding(sudo: bool, added: &[String]) -> Self {
        let never_held = if sudo { 0 } else { Self::named(&["NET_RAW"]).0 };
        Self(Self::of_root(sudo, added).0 | never_held)
    }

    /// What the container is made with.
    pub fn of_container(sudo: bool, added: &[String]) -> Self {
        Self(Self::bounding(sudo, added).0 | Self::named(&GUEST_ONLY).0)
    }

    /// The names of its members, without `CAP_`.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let numbered = NAMES.split(' ').enumerate();
        numbered.filter(move |(number, _)| self.0 & 1 << number != 0).map(|(_, name)| name)
    }
}

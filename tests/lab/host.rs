//! A host: a network namespace, its links, and a scratch directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, panic, thread};

use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use super::sandbox::{ROOT, write};
use super::{PATIENCE, Response, Run, eventually, http, tool};

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
}

impl Host {
    pub(super) fn new(name: &str) -> Self {
        ip(&format!("netns add {name}"));
        let host = Self { name: name.to_owned() };
        fs::create_dir_all(host.path("")).unwrap();
        // IPv6 addresses are usable at once, and IPv4 settings do not depend on the machine's.
        for scope in ["all", "default"] {
            host.sysctl(&format!("net.ipv6.conf.{scope}.accept_dad"), "0");
            host.sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), "0");
            host.sysctl(&format!("net.ipv4.conf.{scope}.promote_secondaries"), "1");
        }
        host.sysctl("net.ipv4.ip_forward", "0");
        host.ip("link set lo up");
        host
    }

    /// Adds `device`, plugged into `bridge`, which is made on first use.
    pub fn attach(&self, device: &str, bridge: &str, addresses: &[&str]) {
        static PORTS: AtomicU32 = AtomicU32::new(0);
        let port = format!("port{}", PORTS.fetch_add(1, Ordering::Relaxed));
        if nix::net::if_::if_nametoindex(bridge).is_err() {
            ip(&format!("link add name {bridge} up type bridge mcast_snooping 0"));
        }
        ip(&format!(
            "link add name {port} up master {bridge} type veth peer name {device} netns {}",
            self.name
        ));
        self.ip(&format!("link set dev {device} up"));
        for address in addresses {
            self.ip(&format!("address add {address} dev {device}"));
        }
        eventually("the link comes up", || {
            ip(&format!("-details link show dev {port}")).contains("state forwarding")
                && self.ip(&format!("link show dev {device}")).contains("state UP")
        });
    }

    /// Runs `ip` with arguments split at spaces.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        self.tool("ip").args(arguments.split_whitespace()).run()
    }

    /// Runs many `ip` commands in one process.
    #[track_caller]
    pub fn ip_batch(&self, commands: impl IntoIterator<Item = String>) {
        let lines: String = commands.into_iter().map(|command| command + "\n").collect();
        self.tool("ip").arg("-batch").arg(self.write("ip-batch", lines)).run();
    }

    /// Frees the namespace, once no process or socket is left in it.
    pub fn remove(&self) {
        ip(&format!("netns delete {}", self.name));
    }

    /// Loads an nftables script.
    pub fn nft(&self, script: &str) {
        self.tool("nft").arg("-f").arg(self.write("rules.nft", format!("{script}\n"))).run();
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        assert!(name.starts_with("net."), "only net.* is private to a host");
        self.enter(|| fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value)).unwrap();
    }

    /// A command that runs on this host. It keeps the process id that it starts with.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.name)).arg(program);
        command
    }

    /// [`Host::command`] for a program from `scripts/tools.sh`.
    pub fn tool(&self, name: &str) -> Command {
        self.command(tool(name))
    }

    /// Runs `work` on this host and waits for it. Sockets and threads that it makes stay on the host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let result = thread::scope(|scope| scope.spawn(|| self.on_this_thread(work)).join());
        result.unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// Starts a thread on this host.
    pub fn thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> thread::JoinHandle<T> {
        let host = self.clone();
        thread::spawn(move || host.on_this_thread(work))
    }

    fn on_this_thread<T>(&self, work: impl FnOnce() -> T) -> T {
        setns(File::open(format!("/run/netns/{}", self.name)).unwrap(), CloneFlags::CLONE_NEWNET)
            .unwrap();
        work()
    }

    pub fn listen(&self, address: &str) -> TcpListener {
        self.enter(|| TcpListener::bind(address)).unwrap()
    }

    /// Connects from the address that the kernel picks. Reads and writes time out after [`PATIENCE`].
    pub fn connect(&self, to: &str) -> io::Result<TcpStream> {
        self.connect_from(if to.starts_with('[') { "::" } else { "0.0.0.0" }, to)
    }

    pub fn connect_from(&self, source: &str, to: &str) -> io::Result<TcpStream> {
        let to: SocketAddr = to.parse().unwrap();
        let socket = self.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None))?;
        socket.bind(&SocketAddr::new(source.parse().unwrap(), 0).into())?;
        match socket.connect_timeout(&to.into(), PATIENCE) {
            // A server that accepts and resets can do both before this thread wakes.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
            result => result?,
        }
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        Ok(socket.into())
    }

    /// A plain HTTP GET.
    pub fn get(&self, address: &str, path: &str) -> io::Result<Response> {
        http::get(&mut self.connect(address)?, path)
    }

    /// Waits for a listening socket on `port`, without connecting to it.
    #[track_caller]
    pub fn wait_listening(&self, port: u16) {
        eventually(&format!("{} listens on port {port}", self.name), || {
            !self.tool("ss").args(["-Hltn", &format!("sport = :{port}")]).run().is_empty()
        });
    }

    /// A path in this host's scratch directory.
    pub fn path(&self, name: &str) -> PathBuf {
        Path::new(ROOT).join(&self.name).join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        write(self.path(name), contents)
    }
}

/// Runs `ip` in the lab's outer namespace.
pub(super) fn ip(arguments: &str) -> String {
    Command::new(tool("ip")).args(arguments.split_whitespace()).run()
}

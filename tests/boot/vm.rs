//! A virtual machine whose `eth0` is on the lab's bridge.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use lab::{Finished, Lab, Process, Run, tool, within};

/// How long anything may take under emulation, on a busy machine.
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, PartialEq)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    /// What image.sh has built.
    fn image_folder(self) -> PathBuf {
        let name = if self == Self::Amd64 { "amd64" } else { "arm64" };
        repository("target/boot").join(name)
    }

    fn emulator(self) -> Command {
        let (name, machine) = match self {
            Self::Amd64 => ("qemu-system-x86_64", "-machine q35 -cpu Westmere,+rdrand"),
            Self::Arm64 => ("qemu-system-aarch64", "-machine virt -cpu cortex-a72"),
        };
        let mut qemu = Command::new(tool(name));
        qemu.args(machine.split(' '));
        for firmware in ["qemu", "seabios"] {
            qemu.arg("-L")
                .arg(repository(&format!("target/tools/pkg/{name}/usr/share/{firmware}")));
        }
        qemu
    }

    fn console(self) -> &'static str {
        if self == Self::Amd64 { "ttyS0" } else { "ttyAMA0" }
    }
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A machine that has not booted yet, and the files that it gets on top of the image's.
pub struct Guest<'a> {
    lab: &'a Lab,
    arch: Arch,
    kernel: PathBuf,
}

impl<'a> Guest<'a> {
    /// `kernel` is a version such as `6.1`.
    pub fn new(lab: &'a Lab, arch: Arch, kernel: &str) -> Self {
        let prefix = format!("vmlinuz-{kernel}.");
        let entries = fs::read_dir(arch.image_folder()).into_iter().flatten().flatten();
        let kernel = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
            .map(|entry| entry.path())
            .next()
            .expect("the image is missing. Run `make test-boot` or `make test-arm64`");
        let guest = Self { lab, arch, kernel };
        guest.add("/opt/lab/agent.sh", "agent.sh");
        guest.write("/etc/hosts", "127.0.0.1 localhost\n");
        guest.write("/etc/resolv.conf", "nameserver 127.0.0.1\n");
        guest
    }

    /// Where the test puts a file for the guest to find at `path`.
    pub fn path(&self, path: &str) -> PathBuf {
        let staged = self.lab.path(&format!("guest{path}"));
        fs::create_dir_all(staged.parent().unwrap()).unwrap();
        staged
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(path), contents).unwrap();
    }

    pub fn copy(&self, path: &str, original: impl AsRef<Path>) {
        fs::copy(original, self.path(path)).unwrap();
    }

    /// Adds a file of tests/boot/guest.
    pub fn add(&self, path: &str, name: &str) {
        self.copy(path, repository("tests/boot/guest").join(name));
    }

    /// Does what `systemctl mask` does.
    pub fn mask(&self, unit: &str) {
        symlink("/dev/null", self.path(&format!("/etc/systemd/system/{unit}"))).unwrap();
    }

    /// Has systemd start the unit in `file` along with `target`.
    pub fn enable(&self, target: &str, file: &str) {
        let unit = file.rsplit('/').next().unwrap();
        symlink(file, self.path(&format!("/etc/systemd/system/{target}.wants/{unit}"))).unwrap();
    }

    /// Boots with no init system, and with `eth0` down.
    pub fn boot_bare(self) -> Vm {
        self.boot("/opt/lab/agent.sh")
    }

    /// Boots systemd. networkd gives `eth0` the first master's address, and the VIP.
    pub fn boot_systemd(self) -> Vm {
        self.write("/etc/hostname", "k8s-master1\n");
        self.add("/etc/systemd/network/eth0.network", "eth0.network");
        self.add("/etc/systemd/system/agent.service", "agent.service");
        self.enable("multi-user.target", "/etc/systemd/system/agent.service");
        self.enable("multi-user.target", "/lib/systemd/system/systemd-networkd.service");
        let wait_online = "/lib/systemd/system/systemd-networkd-wait-online.service";
        self.enable("network-online.target", wait_online);
        // These would only slow the boot.
        self.mask("getty.target");
        self.mask("systemd-logind.service");
        self.boot("/lib/systemd/systemd")
    }

    fn boot(self, program: &str) -> Vm {
        let (files, socket) = (self.lab.path("guest.tar"), self.lab.path("agent.sock"));
        let mut tar = Command::new("tar");
        tar.arg("--create").arg("--file").arg(&files).arg(".").current_dir(self.path("/")).run();
        for arguments in ["tuntap add guest mode tap", "link set guest up master lan"] {
            Command::new(tool("ip")).args(arguments.split(' ')).run();
        }
        let listener = UnixListener::bind(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();

        let disk = self.arch.image_folder().join("disk.img");
        let drives = [
            format!("id=root,if=none,format=raw,snapshot=on,file={}", disk.display()),
            format!("id=files,if=none,format=raw,file={}", files.display()),
        ];
        // Debian's kernels have the driver for NVMe built in, so no initramfs is needed. It
        // numbers its disks in no fixed order, so only the root is one of them.
        let devices = "-nodefaults -display none -serial stdio -accel tcg -m 2G \
            -device nvme,serial=lab,drive=root -device virtio-blk-pci,drive=files \
            -netdev tap,id=lan,ifname=guest,script=no,downscript=no -device virtio-net-pci,netdev=lan,romfile= \
            -device virtio-serial-pci -device virtserialport,chardev=agent";
        let kernel_arguments = format!(
            "console={} quiet root=/dev/nvme0n1 rw rootwait net.ifnames=0 mitigations=off \
             random.trust_cpu=on random.trust_bootloader=on init=/init -- {program}",
            self.arch.console()
        );
        let mut qemu = self.arch.emulator();
        // The guest's clock counts instructions, so a busy host does not make its time-outs expire.
        qemu.args(["-icount", "shift=0"]);
        qemu.args(drives.iter().flat_map(|drive| ["-drive", drive]));
        qemu.arg("-chardev").arg(format!("socket,id=agent,path={}", socket.display()));
        qemu.args(devices.split_whitespace());
        qemu.arg("-kernel").arg(&self.kernel).args(["-append", &kernel_arguments]);
        let process = qemu.background("the virtual machine");

        let (agent, _) = within(PATIENCE, "qemu starts", || {
            process.assert_running();
            listener.accept().ok()
        });
        agent.set_read_timeout(Some(PATIENCE)).unwrap();
        let vm = Vm { agent, _process: process };
        vm.wait_booted();
        vm
    }
}

pub struct Vm {
    agent: UnixStream,
    _process: Process,
}

impl Vm {
    /// Runs a bash script, which stops at the first command that fails.
    #[track_caller]
    pub fn finish(&self, script: &str) -> Finished {
        self.send(script);
        let [code, stdout, stderr] = [(); 3].map(|()| self.receive());
        println!("$ {script}\n{stdout:.2000}{stderr:.2000}");
        Finished { code: Some(code.parse().unwrap()), stdout, stderr }
    }

    /// Runs a script that must succeed, and returns its output without the last newline.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let finished = self.finish(script);
        assert!(finished.success(), "{script}\nfailed:\n{}\n{}", finished.stdout, finished.stderr);
        finished.stdout
    }

    /// Repeats a script until it succeeds.
    #[track_caller]
    pub fn wait_until(&self, script: &str) {
        wait(script, || self.finish(&format!("sleep 1; {script}")).success());
    }

    /// Returns early in the next boot, when other units may still be starting.
    #[track_caller]
    pub fn reboot(&self) {
        // A clean shutdown would take as long as a boot.
        self.send("sync; systemctl reboot --force --force");
        self.wait_booted();
    }

    fn wait_booted(&self) {
        assert_eq!(self.receive(), "booted");
    }

    fn send(&self, script: &str) {
        write!(&self.agent, "{script}\0").unwrap();
    }

    fn receive(&self) -> String {
        let mut field = Vec::new();
        // With a buffer of one byte, nothing of the next field is read.
        let mut reader = BufReader::with_capacity(1, &self.agent);
        reader.read_until(0, &mut field).expect("the virtual machine answers");
        assert_eq!(field.pop(), Some(0), "the virtual machine has stopped");
        String::from_utf8_lossy(&field).into_owned()
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.agent.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            let script = "ip rule; journalctl --lines 40 | cut -c -300; tail /tmp/*.log\0";
            let _ = (&self.agent).write_all(script.as_bytes());
            let fields = BufReader::new(&self.agent).split(0).map_while(Result::ok);
            for field in fields.take(2).skip(1) {
                eprintln!("---- the guest\n{}", String::from_utf8_lossy(&field));
            }
        }
    }
}

/// [`lab::eventually`] for what waits on the guest.
#[track_caller]
pub fn wait(what: &str, mut holds: impl FnMut() -> bool) {
    within(PATIENCE, what, || holds().then_some(()));
}

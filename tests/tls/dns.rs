//! A DNS server, since a hosts file cannot answer one direction and not the other.

use std::net::{IpAddr, UdpSocket};

use hickory_resolver::proto::rr::Name;

use lab::Host;

const A: u16 = 1;
const PTR: u16 = 12;
const AAAA: u16 = 28;
const HEADER: usize = 12;

/// Serves on the host's loopback until the lab ends. Each entry is a name and an address.
pub fn serve(host: &Host, forward: &[(&str, &str)], reverse: &[(&str, &str)]) {
    let mut zone: Vec<(Vec<u8>, u16, Vec<u8>)> = Vec::new();
    for (name, address) in forward {
        zone.push(match address.parse().unwrap() {
            IpAddr::V4(address) => (encode(name), A, address.octets().into()),
            IpAddr::V6(address) => (encode(name), AAAA, address.octets().into()),
        });
    }
    for (name, address) in reverse {
        let owner = Name::from(address.parse::<IpAddr>().unwrap()).to_ascii();
        zone.push((encode(&owner), PTR, encode(name)));
    }

    let socket = host.enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    host.thread(move || {
        let mut query = [0; 1500];
        while let Ok((_, asker)) = socket.recv_from(&mut query) {
            let name_end = HEADER + query[HEADER..].iter().position(|&byte| byte == 0).unwrap() + 1;
            let wanted = u16::from_be_bytes([query[name_end], query[name_end + 1]]);
            let named: Vec<_> = zone
                .iter()
                .filter(|(name, ..)| name.eq_ignore_ascii_case(&query[HEADER..name_end]))
                .collect();
            let answers: Vec<_> = named.iter().filter(|(_, kind, _)| *kind == wanted).collect();

            let code = if named.is_empty() { 3 } else { 0 };
            let mut reply = vec![
                query[0],
                query[1],
                0x85,
                0x80 | code,
                0,
                1,
                0,
                answers.len() as u8,
                0,
                0,
                0,
                0,
            ];
            reply.extend(&query[HEADER..name_end + 4]);
            for (_, kind, data) in answers {
                // A pointer to the question's name, the type, the class IN, a TTL and the data's length.
                reply.extend([
                    0xc0,
                    HEADER as u8,
                    0,
                    *kind as u8,
                    0,
                    1,
                    0,
                    0,
                    0,
                    60,
                    0,
                    data.len() as u8,
                ]);
                reply.extend(data);
            }
            socket.send_to(&reply, asker).unwrap();
        }
    });
}

fn encode(name: &str) -> Vec<u8> {
    let labels = name.split_terminator('.').chain([""]);
    labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).collect()
}

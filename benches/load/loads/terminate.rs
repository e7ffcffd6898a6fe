//! Loads on a relay that does mutual TLS on both sides.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::thread;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::circuit::Circuit;
use crate::catalog::Figures;
use crate::contender::Contender;
use crate::relay::Work;
use crate::rig::{Rig, SERVER_NAME};
use lab::{Cert, TlsStream, certificates};

type ServerStream = StreamOwned<ServerConnection, TcpStream>;

pub fn measure(rig: &Rig, contender: Contender) -> Figures {
    let (client_config, server_config) = configs(rig);
    Circuit::run(rig, contender, Work::Terminate, |circuit| {
        thread::scope(|scope| {
            let (expect, expected) = mpsc::channel();
            let (hand_over, served) = mpsc::channel();
            scope.spawn(move || {
                for () in expected {
                    hand_over.send(serve(circuit, &server_config)).unwrap();
                }
            });
            let open = || {
                expect.send(()).unwrap();
                (connect(circuit, &client_config), served.recv().unwrap())
            };
            let handshakes = circuit.steady_cost(|| {
                let (mut client, mut server) = open();
                client.conn.send_close_notify();
                client.flush().unwrap();
                drop(client);
                // Relays differ in how cleanly they pass a close on. Any end will do.
                assert!(!matches!(server.read(&mut [0]), Ok(1)));
                1
            });
            let (mut client, mut server) = open();
            vec![handshakes.cpu_us, circuit.bulk_cost(&mut server, &mut client).cpu_us]
        })
    })
}

fn connect(circuit: &Circuit, config: &Arc<ClientConfig>) -> TlsStream {
    let connection = ClientConnection::new(config.clone(), SERVER_NAME.try_into().unwrap());
    let mut stream = StreamOwned::new(connection.unwrap(), circuit.dial());
    stream.write_all(b"?").unwrap();
    stream.read_exact(&mut [0]).unwrap();
    stream
}

fn serve(circuit: &Circuit, config: &Arc<ServerConfig>) -> ServerStream {
    let connection = ServerConnection::new(config.clone()).unwrap();
    let mut stream = StreamOwned::new(connection, circuit.accept());
    stream.read_exact(&mut [0]).unwrap();
    stream.write_all(b"!").unwrap();
    stream
}

/// One cipher, one key exchange and no resumption, so that every relay does the same work.
fn configs(rig: &Rig) -> (Arc<ClientConfig>, Arc<ServerConfig>) {
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    });
    let versions = [&rustls::version::TLS13];
    let key = |cert: &Cert| PrivateKeyDer::from_pem_file(&cert.key).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(&rig.ca));
    let roots = Arc::new(roots);

    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .unwrap()
        .with_root_certificates(roots.clone())
        .with_client_auth_cert(certificates(&rig.client.cert), key(&rig.client))
        .unwrap();
    client.resumption = Resumption::disabled();
    client.alpn_protocols = vec![b"h2".to_vec()];

    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(certificates(&rig.server.cert), key(&rig.server))
        .unwrap();
    server.send_tls13_tickets = 0;
    server.alpn_protocols = client.alpn_protocols.clone();
    (Arc::new(client), Arc::new(server))
}

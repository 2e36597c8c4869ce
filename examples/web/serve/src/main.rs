//! Builds the page and serves it on localhost. The one argument is a port; 0 takes any free one.

mod site;

use anyhow::{Context, Result, anyhow};
use tiny_http::{Header, Response, Server};

const DEFAULT_PORT: u16 = 8080;

fn main() -> Result<()> {
    let port = match std::env::args().nth(1) {
        Some(port) => port.parse().with_context(|| format!("`{port}` is not a port"))?,
        None => DEFAULT_PORT,
    };
    let server = Server::http(("127.0.0.1", port))
        .map_err(|error| anyhow!("cannot listen on port {port} ({error}); give another as the argument"))?;
    let site = site::build()?;
    println!("The page is in {}", site.display());
    println!("Open http://{}/", server.server_addr());

    for request in server.incoming_requests() {
        let file = file_for(request.url())
            .and_then(|(name, media_type)| Some((std::fs::read(site.join(name)).ok()?, media_type)));
        let response = match file {
            Some((bytes, media_type)) => Response::from_data(bytes)
                .with_header(Header::from_bytes("Content-Type", media_type).expect("an ASCII header")),
            None => Response::from_string("Not found").with_status_code(404),
        };
        // A browser that has gone away is no reason to stop.
        _ = request.respond(response);
    }
    Ok(())
}

/// The name and media type of the file that `url` asks for. The site has no folders.
fn file_for(url: &str) -> Option<(&str, &'static str)> {
    let name = match url.split('?').next()?.strip_prefix('/')? {
        "" => "index.html",
        name => name,
    };
    let (stem, extension) = name.split_once('.')?;
    let media_type = match extension {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css",
        "js" => "text/javascript",
        "wasm" => "application/wasm",
        _ => return None,
    };
    stem.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then_some((name, media_type))
}

//! `sourcepin pin` and `sourcepin unpin`: the route, with no process to keep it.

use super::{ConfigArg, Exit, block_on, fail, print, warn};
use crate::files::Files;
use crate::route::{self, RouteError};

pub(super) fn pin(config: ConfigArg) -> Exit {
    let config = match config.load(&mut Files::default()) {
        Ok(config) => config,
        Err(exit) => return exit,
    };
    // Before `kubeadm join`, etcd's files are rightly missing.
    config.all_warnings().for_each(warn);
    block_on(async {
        match route::pin(&config).await {
            Ok(route) => done(&format!("pinned {route}\n")),
            Err(error @ RouteError::NotRouteMode) => fail(Exit::Usage, error),
            Err(error) => fail(Exit::Failed, error),
        }
    })
}

/// Reads no config: the route is known by its mark, and must come off even if all else is broken.
pub(super) fn unpin() -> Exit {
    block_on(async {
        match route::unpin().await {
            Ok(true) => {
                done("removed the rule and the route; a running sourcepin puts them back\n")
            }
            Ok(false) => done("nothing is pinned\n"),
            Err(error) => fail(Exit::Failed, error),
        }
    })
}

fn done(report: &str) -> Exit {
    print(report);
    Exit::Fine
}

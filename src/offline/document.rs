//! The plan document: what `serviceroute plan` prints and the agent serves at `/routes`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sources::Stores;
use crate::sources::attachments::plan::{Planner, PolicyPlan};
use crate::sources::pods::plan::{ConfinedPod, ServiceRoutePlan};

/// Every policy's and every ClusterServiceRoute's verdict and routes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// Sorted by namespace and name.
    pub policies: Vec<PolicyPlan>,
    /// Sorted by name. The key is left out where there are none.
    #[serde(rename = "clusterServiceRoutes", default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_service_routes: Vec<ServiceRoutePlan>,
    /// The pods that are confined, in order.
    #[serde(rename = "confinedPods", default, skip_serializing_if = "Vec::is_empty")]
    pub confined_pods: Vec<ConfinedPod>,
}

impl Plan {
    pub(crate) fn of(stores: &Stores, now: Timestamp) -> Self {
        Self {
            policies: Planner::new(&stores.attachments, now).document(),
            cluster_service_routes: stores.pods.document(now),
            confined_pods: stores.pods.confined_pods(),
        }
    }
}

//! The cluster's nodes, and the placement of groups. This state is part of the catalog, so it
//! changes in the same order on every node.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use trivium_broker::admin::{NodeAction, NodeRole};
use trivium_broker::cluster::{GroupId, Incarnation, NodeId};

use crate::NodeInfo;
use crate::placement::balance;

#[derive(Clone, Serialize, Deserialize)]
pub struct ClusterMembership {
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    /// The nodes that may never rejoin.
    pub removed: BTreeSet<NodeId>,
    last_incarnation: u32,
    placements: [Placement; GroupId::COUNT],
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeRecord {
    pub name: String,
    pub address: String,
    pub role: NodeRole,
    /// The node's current incarnation, if it is up.
    pub incarnation: Option<Incarnation>,
    /// The boot number of the node's latest incarnation; zero if it has had none.
    pub boot_number: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Placement {
    /// The nodes that should be voters, of which the first should lead.
    pub desired_voters: Vec<NodeId>,
    /// The desired voters, and all nodes that may still be voters.
    pub replicas: BTreeSet<NodeId>,
    /// Incremented when the set of desired voters changes.
    pub version: u64,
    /// The leader has reported that the group's voters are exactly the desired ones.
    pub is_converged: bool,
}

/// Stored entries identify a variant by its index, so new variants go at the end.
#[derive(Clone, Serialize, Deserialize)]
pub enum MembershipCommand {
    Join(NodeId, NodeInfo),
    /// The node begins an incarnation, with this boot number.
    Up(NodeId, u64, NodeInfo),
    Down(NodeId, Incarnation),
    Admin(String, NodeAction),
    /// The group's voters are those of this version.
    Converged(GroupId, u64),
}

impl ClusterMembership {
    pub fn from_founder(id: NodeId, node_info: &NodeInfo) -> Self {
        let placement = Placement {
            desired_voters: vec![id],
            replicas: [id].into(),
            version: 0,
            is_converged: true,
        };
        Self {
            nodes: [(id, NodeRecord::new(node_info))].into(),
            removed: BTreeSet::new(),
            last_incarnation: 0,
            placements: std::array::from_fn(|_| placement.clone()),
        }
    }

    pub fn placement(&self, group: GroupId) -> &Placement {
        &self.placements[group.index()]
    }

    pub fn get_incarnations(&self) -> BTreeMap<Incarnation, NodeId> {
        self.nodes.iter().filter_map(|(&id, node)| Some((node.incarnation?, id))).collect()
    }

    pub fn is_up(&self, id: NodeId) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.incarnation.is_some())
    }

    /// Applies `command`, or returns the reason for rejecting it.
    pub fn apply(&mut self, command: MembershipCommand) -> Result<(), String> {
        match command {
            MembershipCommand::Join(id, node_info) => self.add_node(id, &node_info)?,
            MembershipCommand::Up(id, boot_number, node_info) => {
                self.begin_incarnation(id, boot_number, node_info)?
            }
            MembershipCommand::Down(id, incarnation) => {
                self.nodes
                    .get_mut(&id)
                    .and_then(|node| node.incarnation.take_if(|current| *current == incarnation));
            }
            MembershipCommand::Admin(name, action) => self.apply_admin_action(&name, action)?,
            MembershipCommand::Converged(group, version) => {
                let placement = &mut self.placements[group.index()];
                if placement.version == version {
                    placement.replicas = placement.desired_voters.iter().copied().collect();
                    placement.is_converged = true;
                }
            }
        }
        self.update_placement();
        Ok(())
    }

    /// Adds a node. A node with the name of one that is down replaces it.
    fn add_node(&mut self, id: NodeId, node_info: &NodeInfo) -> Result<(), String> {
        if self.nodes.contains_key(&id) {
            return Ok(());
        }
        if let Some(old) = self.find_by_name(&node_info.name) {
            if self.is_up(old) {
                return Err(format!("a node named '{}' is running", node_info.name));
            }
            self.set_role(old, NodeRole::Leaving)?;
        }
        self.nodes.insert(id, NodeRecord::new(node_info));
        Ok(())
    }

    fn begin_incarnation(
        &mut self,
        id: NodeId,
        boot_number: u64,
        node_info: NodeInfo,
    ) -> Result<(), String> {
        let node = self.nodes.get_mut(&id).ok_or("this node has been removed")?;
        self.last_incarnation += 1;
        (node.incarnation, node.boot_number, node.address) =
            (Some(Incarnation(self.last_incarnation)), boot_number, node_info.address);
        match (node.role, node_info.is_gateway) {
            (NodeRole::Gateway, false) => node.role = NodeRole::Member,
            // The last member keeps its role.
            (NodeRole::Member | NodeRole::Drained, true) => {
                drop(self.set_role(id, NodeRole::Gateway))
            }
            _ => {}
        }
        Ok(())
    }

    fn apply_admin_action(&mut self, name: &str, action: NodeAction) -> Result<(), String> {
        let id =
            self.find_by_name(name).ok_or_else(|| format!("there is no node named '{name}'"))?;
        match (action, self.nodes[&id].role) {
            (NodeAction::Forget, _) => self.set_role(id, NodeRole::Leaving),
            (_, NodeRole::Gateway) => Err(format!("'{name}' is a gateway, and has no replicas")),
            (NodeAction::Drain | NodeAction::ForceDrain, _) => self.set_role(id, NodeRole::Drained),
            (NodeAction::Revive, _) => self.set_role(id, NodeRole::Member),
        }
    }

    fn find_by_name(&self, name: &str) -> Option<NodeId> {
        let is_match = |node: &NodeRecord| node.name == name && node.role != NodeRole::Leaving;
        self.nodes.iter().find(|(_, node)| is_match(node)).map(|(&id, _)| id)
    }

    fn set_role(&mut self, id: NodeId, role: NodeRole) -> Result<(), String> {
        if role != NodeRole::Member && self.list_members() == [id] {
            return Err("no other node could take its replicas".into());
        }
        if let Some(node) = self.nodes.get_mut(&id) {
            node.role = role;
        }
        Ok(())
    }

    /// Lists the nodes that can hold replicas. A node that has never been up is excluded, since it
    /// may not have received the response to its join.
    fn list_members(&self) -> Vec<NodeId> {
        let is_member = |node: &NodeRecord| node.role == NodeRole::Member && node.boot_number > 0;
        self.nodes.iter().filter(|(_, node)| is_member(node)).map(|(&id, _)| id).collect()
    }

    fn update_placement(&mut self) {
        let mut desired_voters =
            Vec::from_iter(self.placements.iter().map(|group| group.desired_voters.clone()));
        balance(&mut desired_voters, &self.list_members());
        for (group, desired_voters) in self.placements.iter_mut().zip(desired_voters) {
            if BTreeSet::from_iter(&group.desired_voters) != BTreeSet::from_iter(&desired_voters) {
                (group.version, group.is_converged) = (group.version + 1, false);
                group.replicas.extend(&desired_voters);
            }
            group.desired_voters = desired_voters;
        }
        let has_replica =
            |id: &NodeId| self.placements.iter().any(|group| group.replicas.contains(id));
        let removed_nodes = self
            .nodes
            .extract_if(.., |id, node| node.role == NodeRole::Leaving && !has_replica(id));
        self.removed.extend(removed_nodes.map(|(id, _)| id));
    }
}

impl NodeRecord {
    fn new(node_info: &NodeInfo) -> Self {
        let role = if node_info.is_gateway { NodeRole::Gateway } else { NodeRole::Member };
        let NodeInfo { name, address, .. } = node_info.clone();
        Self { name, address, role, incarnation: None, boot_number: 0 }
    }
}

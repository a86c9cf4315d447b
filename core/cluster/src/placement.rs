//! Spreading the groups' replicas and leaders evenly over the nodes, with few moves.

use trivium_broker::cluster::NodeId;

/// A shard survives the loss of any one node.
const SHARD_REPLICAS: usize = 3;

/// Everything depends on the catalog, so it survives the loss of two nodes if the cluster is large
/// enough.
const CATALOG_REPLICAS_MAX: usize = 5;

/// Assigns each group's nodes from `members`. The first group is the catalog, and each group's
/// first node is its leader. Idempotent.
pub fn balance(groups: &mut [Vec<NodeId>], members: &[NodeId]) {
    let Some((catalog, shards)) = groups.split_first_mut().filter(|_| !members.is_empty()) else {
        return;
    };
    let is_large = members.len() >= CATALOG_REPLICAS_MAX;
    fill_groups(
        std::slice::from_mut(catalog),
        members,
        if is_large { CATALOG_REPLICAS_MAX } else { SHARD_REPLICAS },
    );
    fill_groups(shards, members, SHARD_REPLICAS);
    while move_replica(shards, members) {}
    while move_leader(shards) {}
}

fn count_replicas(groups: &[Vec<NodeId>], node: NodeId) -> usize {
    groups.iter().filter(|nodes| nodes.contains(&node)).count()
}

fn count_leaderships(groups: &[Vec<NodeId>], node: NodeId) -> usize {
    groups.iter().filter(|nodes| nodes[0] == node).count()
}

/// Gives each group `size` members, or all if there are fewer.
fn fill_groups(groups: &mut [Vec<NodeId>], members: &[NodeId], size: usize) {
    for nodes in groups.iter_mut() {
        nodes.retain(|node| members.contains(node));
        nodes.truncate(size);
    }
    for index in 0..groups.len() {
        while groups[index].len() < size
            && let others = members.iter().filter(|node| !groups[index].contains(node))
            && let Some(&least_loaded) = others.min_by_key(|&&node| count_replicas(groups, node))
        {
            groups[index].push(least_loaded);
        }
    }
}

/// Moves one replica from the most loaded node to the least loaded, if that improves the balance.
/// Returns whether it did.
fn move_replica(groups: &mut [Vec<NodeId>], members: &[NodeId]) -> bool {
    let loads = members.iter().map(|&node| (count_replicas(groups, node), node));
    let (Some((min_load, to)), Some((max_load, from))) = (loads.clone().min(), loads.max()) else {
        return false;
    };
    let movable = groups.iter_mut().filter(|nodes| max_load > min_load + 1 && !nodes.contains(&to));
    // Prefer moving a follower to moving a leader.
    let candidates = movable.flat_map(|nodes| nodes.iter_mut().enumerate());
    let candidate = candidates.filter(|(_, node)| **node == from).max_by_key(|(rank, _)| *rank);
    candidate.map(|(_, node)| *node = to).is_some()
}

/// Gives one group's leadership to a replica that leads at least two fewer groups. Returns whether
/// there was one.
fn move_leader(groups: &mut [Vec<NodeId>]) -> bool {
    let candidates = groups
        .iter()
        .enumerate()
        .flat_map(|(index, nodes)| (1..nodes.len()).map(move |rank| (index, rank)));
    let get_load_difference = |&(index, rank): &(usize, usize)| {
        count_leaderships(groups, groups[index][0])
            .saturating_sub(count_leaderships(groups, groups[index][rank]))
    };
    let best = candidates
        .max_by_key(get_load_difference)
        .filter(|candidate| get_load_difference(candidate) > 1);
    best.map(|(index, rank)| groups[index].swap(0, rank)).is_some()
}

#[cfg(test)]
mod tests {
    use trivium_broker::cluster::GroupId;

    use super::*;

    #[test]
    fn resizing_keeps_load_even_with_few_moves() {
        let mut groups = vec![vec![1]; GroupId::COUNT];
        for count in (1..=12).chain((1..12).rev()) {
            let (members, before) = (Vec::from_iter(1..=count), groups.clone());
            balance(&mut groups, &members);
            let (shards, size) = (&groups[1..], SHARD_REPLICAS.min(members.len()));
            assert!(shards.iter().all(|nodes| nodes.len() == size));
            for &node in &members {
                let share = |total: usize| total as f64 / count as f64;
                let replica_count = count_replicas(shards, node) as f64;
                assert!(
                    (replica_count - share(GroupId::SHARDS * size)).abs() < 1.0,
                    "{count}: {groups:?}"
                );
                let leader_count = count_leaderships(shards, node) as f64;
                assert!((leader_count - share(GroupId::SHARDS)).abs() < 2.0, "{count}: {groups:?}");
            }
            let count_added = |(old, new): (&Vec<u64>, &Vec<u64>)| {
                new.iter().filter(|node| !old.contains(*node)).count()
            };
            let moved: usize = before[1..].iter().zip(shards).map(count_added).sum();
            assert!(moved <= GroupId::SHARDS * size / count as usize + 2, "{count}: {moved} moves");
            let balanced = groups.clone();
            balance(&mut groups, &members);
            assert_eq!(groups, balanced);
        }
    }
}

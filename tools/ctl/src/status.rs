//! `status` and `cluster_status`: the lines and JSON members of `rabbitmqctl` that apply to
//! Trivium.

use serde_json::{Value, json};

use super::column::{as_items, format_plain};
use super::error::{CtlError, ExitStatus, Result};
use super::{Ctl, cluster};

pub fn get_node_name(overview: &Value) -> Result<String> {
    let name = overview["node"].as_str().map(str::to_owned);
    name.ok_or_else(|| CtlError::new(ExitStatus::NoPermission, "this needs the monitoring tag"))
}

pub fn print_node_status(ctl: &Ctl) -> Result {
    let overview = ctl.request(&["overview"])?.get()?;
    let name = get_node_name(&overview)?;
    ctl.out.print_banner(format!("Status of node {name} ..."));
    let node = ctl.request(&["nodes", &name])?.get()?;
    let status = json!({
        "node": name,
        "pid": format_plain(&node["os_pid"]).parse::<u32>().ok(),
        "uptime": node["uptime"].as_u64().map(|milliseconds| milliseconds / 1000),
        "rabbitmq_version": overview["rabbitmq_version"],
        "product_name": overview["product_name"],
        "product_version": overview["product_version"],
        "data_directory": node["db_dir"],
        "alarms": list_alarms(&node),
        "memory": {"total": {"rss": node["mem_used"]}},
        "vm_memory_high_watermark_limit": node["mem_limit"],
        "file_descriptors": {"total_used": node["fd_used"], "total_limit": node["fd_total"]},
        "disk_free": node["disk_free"],
        "disk_free_limit": node["disk_free_limit"],
        "totals": {
            "connection_count": overview["object_totals"]["connections"],
            "queue_count": overview["object_totals"]["queues"],
            "virtual_host_count": ctl.request(&["vhosts"])?.columns("name").list()?.len(),
        },
        "listeners": Vec::from_iter(list_listeners(&overview).into_iter().filter(|listener| listener["node"] == name)),
    });
    ctl.out.print_result(&status, describe_node(&status))
}

fn describe_node(status: &Value) -> Vec<String> {
    let lookup = |pointer| status.pointer(pointer).unwrap_or(&Value::Null);
    let line = |label, pointer| format!("{label}: {}", format_plain(lookup(pointer)));
    let size = |label, pointer| {
        format!("{label}: {:.4} gb", lookup(pointer).as_f64().unwrap_or_default() / 1e9)
    };
    let runtime = vec![
        line("OS PID", "/pid"),
        line("Uptime (seconds)", "/uptime"),
        line("Product name", "/product_name"),
        line("Product version", "/product_version"),
        line("RabbitMQ version", "/rabbitmq_version"),
        line("Node name", "/node"),
    ];
    let memory = vec![
        size("Total memory used", "/memory/total/rss"),
        size("Memory high watermark", "/vm_memory_high_watermark_limit"),
    ];
    let files = [
        line("Total", "/file_descriptors/total_used"),
        line("limit", "/file_descriptors/total_limit"),
    ];
    let disk = vec![
        size("Low free disk space watermark", "/disk_free_limit"),
        size("Free disk space", "/disk_free"),
    ];
    let totals = vec![
        line("Connection count", "/totals/connection_count"),
        line("Queue count", "/totals/queue_count"),
        line("Virtual host count", "/totals/virtual_host_count"),
    ];
    format_sections([
        ("Runtime", runtime),
        ("Data directory", vec![line("Node data directory", "/data_directory")]),
        ("Alarms", map_lines(as_items(lookup("/alarms")), describe_alarm)),
        ("Memory", memory),
        ("File Descriptors", vec![files.join(", ")]),
        ("Free Disk Space", disk),
        ("Totals", totals),
        (
            "Listeners",
            map_lines(as_items(lookup("/listeners")), |listener| {
                format!("Interface: {}", format_listener(listener))
            }),
        ),
    ])
}

pub fn print_cluster_status(ctl: &Ctl) -> Result {
    let fields = "node,cluster_name,product_name,listeners";
    let overview = ctl.request(&["overview"])?.columns(fields).get()?;
    ctl.out.print_banner(format!("Cluster status of node {} ...", get_node_name(&overview)?));
    let (nodes, cluster) = (ctl.request(&["nodes"])?.list()?, ctl.request(&["cluster"])?.get()?);
    let flags = ctl.request(&["feature-flags"])?.list()?;
    let filter_nodes = |field: &str, value: Value| -> Vec<_> {
        nodes.iter().filter(|node| node[field] == value).cloned().collect()
    };
    let (running, disk_nodes) =
        (filter_nodes("running", true.into()), filter_nodes("type", "disc".into()));
    let alarms: Vec<_> = running.iter().flat_map(list_alarms).collect();
    let listeners = list_listeners(&overview);
    let name = |node: &Value| format_plain(&node["name"]);
    let by_node = |value: &dyn Fn(&Value) -> Value| -> Value {
        running.iter().map(|node| (name(node), value(node))).collect()
    };
    let mut status = json!({
        "cluster_name": overview["cluster_name"],
        "disk_nodes": map_lines(&disk_nodes, name),
        "ram_nodes": map_lines(&filter_nodes("type", "ram".into()), name),
        "running_nodes": map_lines(&running, name),
        "versions": by_node(&|node| json!({"rabbitmq_version": node["rabbitmq_version"]})),
        "alarms": alarms,
        "partitions": {},
        "listeners": by_node(&|node| {
            listeners.iter().filter(|listener| listener["node"] == node["name"]).cloned().collect()
        }),
        "feature_flags": flags,
    });
    let mut sections = vec![(
        "Basics",
        vec![format!("Cluster name: {}", format_plain(&overview["cluster_name"]))],
    )];
    if cluster["clustered"] == true {
        for field in ["has_majority", "nodes", "shards", "leaderless", "moving", "lag"] {
            status[field] = cluster[field].clone();
        }
        status["maintenance_status"] = by_node(&|node| match node["being_drained"] == true {
            true => "marked for maintenance".into(),
            false => "not under maintenance".into(),
        });
        sections.push(("Nodes", map_lines(as_items(&cluster["nodes"]), describe_member)));
        sections.push(("Shards", describe_shards(&cluster)));
    }
    let version = |node: &Value| {
        let version = node["trivium_version"].as_str().unwrap_or("(no response)");
        format!("{}: {} {version}", name(node), format_plain(&overview["product_name"]))
    };
    let listener = |listener: &Value| {
        format!(
            "Node: {}, interface: {}",
            format_plain(&listener["node"]),
            format_listener(listener)
        )
    };
    let flag =
        |flag: &Value| format!("Flag: {}, state: {}", name(flag), format_plain(&flag["state"]));
    let lost_quorum =
        (cluster["has_majority"] == false).then(|| cluster::describe_lost_quorum(&cluster));
    sections.extend([
        ("Disk Nodes", map_lines(&disk_nodes, name)),
        ("Running Nodes", map_lines(&running, name)),
        ("Versions", map_lines(&running, version)),
        ("Alarms", map_lines(&alarms, describe_alarm)),
        ("Network Partitions", Vec::from_iter(lost_quorum)),
        ("Listeners", map_lines(&listeners, listener)),
        ("Feature flags", map_lines(&flags, flag)),
    ]);
    ctl.out.print_result(&status, format_sections(sections))
}

fn describe_member(node: &Value) -> String {
    let [name, address, role, led, replica_count] =
        ["name", "address", "role", "shards_led", "shards_held"]
            .map(|field| format_plain(&node[field]));
    let state = if node["running"] == true { "running" } else { "down" };
    let lag = node["lag"].as_u64().map(|lag| format!(", lag {lag}")).unwrap_or_default();
    format!("{name} at {address}: {role}, {state}, leads {led} shards, holds {replica_count}{lag}")
}

fn describe_shards(cluster: &Value) -> Vec<String> {
    let groups = |field: &str| match as_items(&cluster[field]) {
        [] => "none".to_owned(),
        group_indexes => map_lines(group_indexes, |index| {
            if index == 0 { "catalog".into() } else { format_plain(index) }
        })
        .join(", "),
    };
    let lag = cluster["lag"].as_u64().map_or("unknown".into(), |lag| lag.to_string());
    vec![
        format!("Total: {}", cluster["shards"]),
        format!("Without a leader: {}", groups("leaderless")),
        format!("Moving: {}", groups("moving")),
        format!("Maximum lag (log entries): {lag}"),
    ]
}

fn list_alarms(node: &Value) -> Vec<Value> {
    let kinds = [("mem_alarm", "memory"), ("disk_free_alarm", "disk")].into_iter();
    let alarm =
        |resource| json!({"type": "resource_limit", "resource": resource, "node": node["name"]});
    kinds.filter(|(field, _)| node[field] == true).map(|(_, resource)| alarm(resource)).collect()
}

fn describe_alarm(alarm: &Value) -> String {
    let kind = if alarm["resource"] == "memory" { "Memory" } else { "Free disk space" };
    format!("{kind} alarm on node {}", format_plain(&alarm["node"]))
}

fn list_listeners(overview: &Value) -> Vec<Value> {
    let listener = |listener: &Value| {
        let (node, interface) = (&listener["node"], &listener["ip_address"]);
        json!({"node": node, "interface": interface, "port": listener["port"], "protocol": listener["protocol"]})
    };
    as_items(&overview["listeners"]).iter().map(listener).collect()
}

fn format_listener(listener: &Value) -> String {
    let [interface, port, protocol] =
        ["interface", "port", "protocol"].map(|field| format_plain(&listener[field]));
    format!("{interface}, port: {port}, protocol: {protocol}")
}

fn map_lines(values: &[Value], line: impl Fn(&Value) -> String) -> Vec<String> {
    values.iter().map(line).collect()
}

fn format_sections(sections: impl IntoIterator<Item = (&'static str, Vec<String>)>) -> Vec<String> {
    let section = |(title, lines): (&str, Vec<String>)| {
        let lines = if lines.is_empty() { vec!["(none)".to_owned()] } else { lines };
        ["", title, ""].map(str::to_owned).into_iter().chain(lines)
    };
    sections.into_iter().flat_map(section).skip(1).collect()
}

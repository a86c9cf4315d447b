// The fields of management API responses that the UI reads.

type FieldTable = Record<string, any>;
/** Counters such as `publish`, each with a `NAME_details` entry that holds its rate. */
type Counters = Record<string, any>;
type MetricDetails = { rate: number; samples?: { sample: number; timestamp: number }[] };
type Paged<T> = { items: T[]; page_count: number; filtered_count: number; total_count: number };
type ResourceId = { vhost: string; name: string };
type Address = {
  exchange?: string;
  routing_key?: string;
  mqtt_topic?: string;
  stomp_destination?: string;
};

interface Overview {
  cluster_name: string;
  trivium_version: string;

  object_totals: Record<"connections" | "consumers" | "exchanges" | "queues", number>;
  queue_totals: Counters;
  message_stats: Counters;
  protocols: Record<string, { connections: number; message_stats: Counters }>;
  alarms: { resource: "memory" | "disk"; node: string }[];
  /** `has_majority` and `missing_nodes` are present only in a cluster. */
  has_majority?: boolean;
  missing_nodes?: string[];
  /** `node` and the fields below it are present only for users with the `monitoring` tag. */
  node?: string;
  discards?: Counters;
  mem_used_details?: MetricDetails;
  disk_free_details?: MetricDetails;
  listeners?: { node: string; protocol: string; ip_address: string; port: number }[];
}

interface ClusterMember {
  name: string;
  address: string;
  role: "member" | "gateway" | "drained" | "leaving";
  running: boolean;
  shards_led: number;
  shards_held: number;
  lag: number | null;
}

/** The optional fields are absent for a node that does not respond. */
interface BrokerNode extends ClusterMember {
  uptime?: number;
  mem_used?: number;
  mem_limit?: number;
  mem_alarm?: boolean;
  disk_free?: number;
  disk_free_limit?: number;
  disk_free_alarm?: boolean;
}

interface RaftGroup {
  number: number;
  kind: "catalog" | "shard";
  leader: string | null;
  moving: boolean;
  replicas: { node: string; lag: number | null }[];
}

interface Cluster {
  name: string;
  node: string;
  clustered: boolean;
  shards: number;
  leaderless: number[];
  moving: number[];
  lag: number | null;
  nodes: ClusterMember[];
  groups: RaftGroup[];
}

interface Connection extends ResourceId {
  node: string;
  user: string;
  protocol: string;
  state: string;
  ssl: boolean;

  timeout?: number;
  connected_at: number;
  client_id?: string;
  user_provided_name?: string;
  client_properties?: FieldTable;
  message_stats?: Counters;
}

interface Channel extends ResourceId {
  number: number;
  confirm: boolean;
  transactional: boolean;
  prefetch_count: number;
  consumer_count: number;
  messages_unacknowledged: number;
  message_stats?: Counters;
}

interface Consumer {
  consumer_tag: string;
  ack_required: boolean;
  active: boolean;
  prefetch_count: number;
  channel_details: { connection_name?: string; user?: string };
}

interface DeclaredResource extends ResourceId {
  type: string;
  durable: boolean;
  auto_delete: boolean;
  arguments: FieldTable;
  policy?: string;
  message_stats?: Counters;
}

interface Exchange extends DeclaredResource {
  internal: boolean;
  messages_held?: number;
  statistics?: Record<string, number>;
  problem?: string;
}

interface Queue extends DeclaredResource {
  node: string;
  state: string;
  members?: string[];
  online?: string[];
  exclusive: boolean;
  consumers: number;
  messages: number;
  messages_ready: number;
  messages_unacknowledged: number;
  messages_delayed?: number;
  message_bytes?: number;
  operator_policy?: string;
  effective_policy_definition?: FieldTable;
  consumer_details?: Consumer[];
}

interface RouteStep {
  source: string;
  destination: string;
  destination_type: "queue" | "exchange";
  routing_key: string;
  arguments: FieldTable;
}

interface Binding extends RouteStep {
  vhost: string;
  properties_key: string;
}

interface Explanation {
  exchange: string;
  routing_key: string;
  queues: string[];
  steps: (RouteStep & { kind: "binding" | "default" | "alternate" })[];
  outcomes: { exchange: string; outcome: string; due?: number }[];
  hidden: number;
}

interface Message {
  exchange: string;
  routing_key: string;
  properties: FieldTable;
  payload: string;
  payload_bytes: number;
  payload_encoding: "string" | "base64";
}

type QueuedMessage = Message & { id: string; position: number; delivery_count: number };
type HeldMessage = Message & { id: string; due: number };
type RetainedMessage = Message & { topic: string; expires: number | null };
type HeldMessageSummary = {
  vhost: string;
  exchange: string;
  messages: number;
  bytes: number;
  next_due: number;
};

interface TraceEvent extends Partial<Message> {
  event: string;
  time: number;
  trace_id: number | string | null;
  message_id?: string;
  queue?: string;
  queues?: string[];
  client?: { name: string; protocol: string; user: string; client_id?: string };
  reason?: string;
  due?: number;
  count?: number;
  node?: string;
  nodes?: string[];
}

interface MqttSession extends ResourceId {
  connected: boolean;
  queue: string;
  messages: number;
  expiry_interval: number;
  subscriptions: { filter: string; qos: number }[];
}

interface Vhost {
  name: string;
  description?: string;
  tracing: boolean;
  protected_from_deletion: boolean;
  messages?: number;
  message_stats?: Counters;
}

type User = { name: string; tags: string[]; password_hash?: string };

interface Permission {
  user: string;
  vhost: string;
  /** Present only in a topic permission, which has no `configure` pattern. */
  exchange?: string;
  configure?: string;
  write: string;
  read: string;
}

interface Policy extends ResourceId {
  pattern: string;
  "apply-to": string;
  priority: number;
  definition: FieldTable;
}

/** Source text access, which TypeScript's library does not describe yet. */
interface JSON {
  parse(text: string, reviver: (key: string, value: any, context: { source: string }) => any): any;
  rawJSON(text: string): unknown;
}

interface SpaceOwner {
  kind: "queue" | "exchange" | "offline_session" | "retained";
  vhost: string;
  name: string;
  messages: number;
  bytes: number;
}

interface DiskUsage {
  largest: SpaceOwner[];
  offline_sessions: { count: number; messages: number; bytes: number; partial: boolean };
  file_system?: {
    total_bytes: number;
    data_directory_bytes: number;
    reserve_bytes: number;
    other_files_bytes: number;
  };
}

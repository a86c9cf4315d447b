package trivium.examples;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.DeliverCallback;
import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;

/** Request-reply: each request carries a reply-to address and a correlation id. */
public final class Rpc {
    private static final String REQUESTS = "examples.stock";
    private static final Map<String, Integer> STOCK = Map.of("tea", 12, "coffee", 3);

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            serve(connection.createChannel());

            var client = new Client(connection.createChannel());
            for (String product : List.of("tea", "coffee", "cocoa")) {
                System.out.println(product + ": " + client.call(product));
            }
        }
    }

    private static void serve(Channel channel) throws IOException {
        DeliverCallback handleRequest = (tag, request) -> {
            String reply = STOCK.getOrDefault(new String(request.getBody(), UTF_8), 0) + " in stock";
            BasicProperties requestProperties = request.getProperties();
            String correlationId = requestProperties.getCorrelationId();
            var properties = new BasicProperties.Builder().correlationId(correlationId).build();
            channel.basicPublish("", requestProperties.getReplyTo(), properties, reply.getBytes(UTF_8));
        };
        channel.queueDeclare(REQUESTS, true, false, true, null);
        channel.basicConsume(REQUESTS, true, handleRequest, tag -> {});
    }

    private static final class Client {
        /** Direct reply-to: replies come straight to this channel, with no queue to declare. */
        private static final String REPLIES = "amq.rabbitmq.reply-to";

        private final Channel channel;
        private final Map<String, CompletableFuture<String>> pending = new ConcurrentHashMap<>();

        Client(Channel channel) throws IOException {
            this.channel = channel;
            DeliverCallback complete = (tag, reply) -> {
                var caller = pending.get(reply.getProperties().getCorrelationId());
                if (caller != null) {
                    caller.complete(new String(reply.getBody(), UTF_8));
                }
            };
            channel.basicConsume(REPLIES, true, complete, tag -> {});
        }

        String call(String request) throws Exception {
            String id = UUID.randomUUID().toString();
            var reply = new CompletableFuture<String>();
            pending.put(id, reply);
            try {
                var properties = new BasicProperties.Builder().replyTo(REPLIES).correlationId(id).build();
                channel.basicPublish("", REQUESTS, properties, request.getBytes(UTF_8));
                return reply.get(Broker.TIMEOUT_MS, MILLISECONDS);
            } finally {
                pending.remove(id);
            }
        }
    }
}

package trivium.interop;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.io.IOException;
import java.util.Scanner;

/**
 * An AMQP client on {@code amq.topic} that reads commands from stdin and responds on stdout.
 *
 * <pre>
 * subscribe PATTERN    subscribed, then for each message: delivered JSON
 * publish JSON         confirmed
 * </pre>
 */
public final class Peer {
    private static final String EXCHANGE = "amq.topic";
    private static final int CONFIRM_TIMEOUT_MS = 10_000;

    private final Channel channel;

    private Peer(Channel channel) throws IOException {
        this.channel = channel;
        channel.confirmSelect();
    }

    public static void main(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(args[0]);
        factory.setAutomaticRecoveryEnabled(false);
        try (Connection connection = factory.newConnection()) {
            var peer = new Peer(connection.createChannel());
            var input = new Scanner(System.in);
            while (input.hasNext()) {
                String command = input.next();
                String argument = input.nextLine().strip();
                switch (command) {
                    case "subscribe" -> peer.subscribe(argument);
                    case "publish" -> peer.publish(Message.fromJson(argument));
                    default -> throw new IllegalArgumentException("unknown command " + command);
                }
            }
        }
    }

    private void subscribe(String pattern) throws IOException {
        String queue = channel.queueDeclare().getQueue();
        channel.queueBind(queue, EXCHANGE, pattern);
        channel.basicConsume(queue, false, (tag, delivery) -> report(delivery), tag -> {});
        System.out.println("subscribed");
    }

    private void publish(Message message) throws Exception {
        channel.basicPublish(EXCHANGE, message.key(), message.properties().build(), message.body());
        channel.waitForConfirmsOrDie(CONFIRM_TIMEOUT_MS);
        System.out.println("confirmed");
    }

    private void report(Delivery delivery) throws IOException {
        channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
        System.out.println("delivered " + Message.fromDelivery(delivery).toJson());
    }
}

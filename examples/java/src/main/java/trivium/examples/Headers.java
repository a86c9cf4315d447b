package trivium.examples;

import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import java.util.Map;

/** A headers exchange ignores the key, and matches all or any of a binding's headers. */
public final class Headers {
    private static final String EXCHANGE = "examples.printing";

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            Channel channel = Broker.openConfirmChannel(connection);
            channel.exchangeDeclare(EXCHANGE, "headers");

            var plotter = Mailbox.open(channel, "plotter");
            channel.queueBind(plotter.queue(), EXCHANGE, "", Map.of("x-match", "all", "paper", "A0", "colour", true));

            var shop = Mailbox.open(channel, "print shop");
            channel.queueBind(shop.queue(), EXCHANGE, "", Map.of("x-match", "any", "paper", "A0", "colour", true));

            submit(channel, "poster", Map.of("paper", "A0", "colour", true));
            submit(channel, "floor plan", Map.of("paper", "A0", "colour", false));
            submit(channel, "flyer", Map.of("paper", "A5", "colour", true));
            submit(channel, "memo", Map.of("paper", "A4", "colour", false));

            plotter.print();
            shop.print();
        }
    }

    private static void submit(Channel channel, String job, Map<String, Object> headers) throws Exception {
        Broker.publish(channel, EXCHANGE, "", new BasicProperties.Builder().headers(headers).build(), job);
    }
}

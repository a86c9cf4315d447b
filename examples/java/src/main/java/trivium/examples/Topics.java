package trivium.examples;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;

/** A topic exchange matches dotted keys: {@code *} is one word, {@code #} any number of them. */
public final class Topics {
    private static final String EXCHANGE = "examples.sensors";

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            Channel channel = Broker.openConfirmChannel(connection);
            channel.exchangeDeclare(EXCHANGE, "topic");

            var thermostat = Mailbox.open(channel, "thermostat");
            channel.queueBind(thermostat.queue(), EXCHANGE, "*.temperature");

            var panel = Mailbox.open(channel, "cellar panel");
            channel.queueBind(panel.queue(), EXCHANGE, "cellar.#");

            Broker.publish(channel, EXCHANGE, "cellar.temperature", "cellar 12 C");
            Broker.publish(channel, EXCHANGE, "cellar.humidity", "cellar 80 %");
            Broker.publish(channel, EXCHANGE, "cellar.pump.state", "cellar pump off");
            Broker.publish(channel, EXCHANGE, "attic.temperature", "attic 27 C");
            Broker.publish(channel, EXCHANGE, "attic.humidity", "nobody asked for this");

            thermostat.print();
            panel.print();
        }
    }
}
